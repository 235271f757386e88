"""Compiles specs into a folder: in parallel, atomically, and once across processes."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from ..specs.base import Spec
from .store import is_whole, library_name
from .toolchain import Compiler, link


def is_built(spec: Spec, folder: Path, keep_ir: bool = False) -> bool:
    library = folder / library_name(spec)
    return is_whole(library) and (not keep_ir or library.with_suffix(".cubin").exists())


def build(
    specs: Iterable[Spec],
    folder: Path,
    *,
    jobs: int | None = None,
    keep_ir: bool = False,
    advance: Callable[[], object] = lambda: None,
) -> None:
    """Compile what `folder` lacks, and call `advance` after each spec."""
    pending = deque(specs)

    def work() -> None:
        with Compiler() as compiler:
            while True:
                try:
                    spec = pending.popleft()
                except IndexError:
                    return
                _build_one(compiler, spec, folder.absolute(), keep_ir)
                advance()

    workers = max(min(jobs or len(os.sched_getaffinity(0)), len(pending)), 1)
    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(workers)]:
                future.result()
        finally:
            pending.clear()


def _build_one(compiler: Compiler, spec: Spec, folder: Path, keep_ir: bool) -> None:
    library = folder / library_name(spec)
    with FileLock(folder / ".locks" / library.stem):
        if is_built(spec, folder, keep_ir):
            return
        with TemporaryDirectory(prefix=".", dir=folder) as name:
            scratch = Path(name)
            link(scratch / "kernel.so", compiler.compile(spec, scratch, keep_ir))
            for suffix in (".ptx", ".cubin", ".so"):
                for product in scratch.glob(f"*{suffix}"):
                    product.replace(library.with_suffix(suffix))
