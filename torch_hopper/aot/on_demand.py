"""Compiles into the cache for a running program, which waits only for the kernel that it calls."""

import atexit
import logging
import threading
from collections.abc import Iterable
from contextlib import suppress

from ..specs.base import Spec
from ..specs.sets import likely_after
from .builder import Compiler, Job
from .store import KernelError, cache_folder, find, library_name

_log = logging.getLogger("torch_hopper")
_lock = threading.Lock()
_compiler: Compiler | None = None
_requested: set[Spec] = set()
"""What the running compiler has been asked for."""


def compile_now(spec: Spec) -> None:
    """Also starts on the kernels that are likely to follow."""
    with _lock:
        try:
            compiler, folder = _running_compiler(), cache_folder()
            compiler.submit(Job(spec, folder))
            _requested.add(spec)
            _queue(_missing(likely_after(spec)))
            done = len(_requested) - len(_missing(_requested))
            message = "torch_hopper: compiling %s into %s, once (%d of %d kernels done)"
            _log.warning(message, spec.label, folder, done, len(_requested))
            compiler.wait()
        except BaseException:
            stop()  # or an interrupted job's answer would be taken for the next one's
            raise


def compile_later(specs: Iterable[Spec]) -> None:
    """A failure shows when a call needs the kernel."""
    if missing := _missing(specs):
        with _lock, suppress(KernelError, OSError):
            _queue(missing)


@atexit.register
def stop() -> None:
    global _compiler
    if _compiler:
        _compiler.close()
    _compiler = None
    _requested.clear()


def _missing(specs: Iterable[Spec]) -> list[Spec]:
    return [spec for spec in specs if not find(library_name(spec))]


def _running_compiler() -> Compiler:
    global _compiler
    if not (_compiler and _compiler.is_running):
        stop()
        _compiler = Compiler()
    return _compiler


def _queue(specs: list[Spec]) -> None:
    """These go ahead of earlier requests, as a backward starts with the last op's gradients."""
    compiler, folder = _running_compiler(), cache_folder()
    new = [spec for spec in specs if spec not in _requested]
    _requested.update(new)
    compiler.submit(*(Job(spec, folder, is_awaited=False) for spec in reversed(new)))
