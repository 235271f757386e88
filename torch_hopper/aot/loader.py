"""Turns a spec into a callable, and compiles it first where it must and may."""

import json
import os
import shlex
from collections.abc import Callable
from functools import cache
from pathlib import Path

import tvm_ffi

from ..specs.base import Spec
from ..specs.sets import with_variants
from . import driver_version, dsl_runtime, on_demand
from .kernel_list import encode, record, without_arguments
from .store import KernelError, cache_folder, damaged_copies, find, library_name, search_folders


def compiles_on_demand() -> bool:
    return os.environ.get("TORCH_HOPPER_JIT") != "0"


@cache
def load(spec: Spec) -> Callable[..., None]:
    record(spec)
    spec = without_arguments(spec)  # the compile server cannot read a recorded launch's addresses
    driver_version.require()
    library = find(library_name(spec)) or _compile(spec)
    driver_version.require(driver_version.needed_by(library), library)
    if library.parent == cache_folder() and compiles_on_demand():
        on_demand.compile_later(with_variants([spec]))  # an earlier run may have ended too soon
    dsl_runtime.load()
    return tvm_ffi.load_module(str(library))["run"]


def _compile(spec: Spec) -> Path:
    if not compiles_on_demand():
        raise _missing(spec, "TORCH_HOPPER_JIT is 0")
    try:
        on_demand.compile_now(spec)
    except (KernelError, OSError) as error:
        raise _missing(spec, str(error)) from error
    if not (library := find(library_name(spec))):
        raise _missing(spec, "its sources have changed since this process started")
    return library


def _missing(spec: Spec, reason: str) -> KernelError:
    damage = "".join(f"{path} is damaged. " for path in damaged_copies(library_name(spec)))
    return KernelError(
        f"{damage}The kernel {spec.label} is not in {', '.join(map(str, search_folders()))}, and"
        f" cannot be compiled now: {reason}.\nBuild it, and set TORCH_HOPPER_KERNELS=DIR:\n"
        f"  echo {shlex.quote(json.dumps(encode(spec)))}"
        " | python -m torch_hopper build --from /dev/stdin --out DIR"
    )
