"""Builds and loads `launcher.c`. It lies among the kernels, and every `build` adds it."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import tvm_ffi
from tvm_ffi import libinfo

from .loader import compiles_on_demand
from .store import ARCHITECTURE, KernelError, cache_folder, find, is_whole
from .toolchain import link

_SOURCE = Path(__file__).with_suffix(".c")


def library_name() -> str:
    digest = hashlib.sha256(ARCHITECTURE.encode() + _SOURCE.read_bytes())
    return f"launcher-{digest.hexdigest()[:12]}.so"


def build(folder: Path) -> Path:
    library = folder / library_name()
    if not is_whole(library):
        folder.mkdir(parents=True, exist_ok=True)
        headers = libinfo.find_include_path(), libinfo.find_dlpack_include_path()
        with TemporaryDirectory(prefix=".", dir=folder) as scratch:
            built = Path(scratch, library.name)
            link(built, "-O2", "-fPIC", *(f"-I{path}" for path in headers), _SOURCE)
            built.replace(library)
    return library


@cache
def load() -> Callable[..., bool]:
    library = find(library_name())
    if not (library or compiles_on_demand()):
        raise KernelError(
            f"{library_name()} is not among the kernels, and TORCH_HOPPER_JIT is 0."
            " `python -m torch_hopper build` adds it to any folder that it builds."
        )
    return tvm_ffi.load_module(str(library or build(cache_folder())))["run"]
