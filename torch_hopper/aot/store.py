"""Where compiled kernels lie, and what they are called."""

import hashlib
import os
import platform
import struct
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from ..specs.base import Spec
from ..specs.families import FAMILIES

ARCHITECTURE = platform.machine()
PACKAGE = Path(__file__).parent.parent
BUNDLED = PACKAGE / "compiled"
_SHARED_SOURCES = (
    "aot/worker specs/base specs/arguments specs/dropout specs/tile_counter kernels/common/**/*"
)
_CHOOSERS = "family", "compositions", "rules"
"""Modules under `specs` that choose among kernels, and shape none."""


class KernelError(RuntimeError):
    """A kernel cannot be found, built or loaded."""


def cache_folder() -> Path:
    return user_cache_path("torch_hopper").absolute()


def search_folders() -> list[Path]:
    chosen = os.environ.get("TORCH_HOPPER_KERNELS")
    return [*([Path(chosen).expanduser().absolute()] if chosen else []), BUNDLED, cache_folder()]


def sources(family: str) -> list[Path]:
    """All that the code of its kernels comes from."""
    own = f"specs/{family}/**/*", f"kernels/{family}/**/*"
    patterns = *_SHARED_SOURCES.split(), *FAMILIES[family].borrowed, *own
    found = (x for pattern in patterns for x in PACKAGE.glob(f"{pattern}.py"))
    return sorted(x for x in found if x.stem not in _CHOOSERS)


@cache
def _source_digest(family: str) -> bytes:
    """The DSL's version is left out. A wheel is built by one and run beside another, or none."""
    code = b"".join(source.read_bytes() for source in sources(family))
    return hashlib.sha256(ARCHITECTURE.encode() + code).digest()


def library_name(spec: Spec) -> str:
    digest = hashlib.sha256(_source_digest(spec.family) + repr(spec).encode())
    return f"{spec.label}-{digest.hexdigest()[:12]}.so"


def is_whole(library: Path) -> bool:
    """Whether it reaches the end of its section table. Loading a truncated library crashes."""
    if not library.is_file():
        return False
    with library.open("rb") as file:
        header = file.read(64).ljust(64)
    magic, table, entry_size, entries = struct.unpack("<4s36xQ10xHH2x", header)
    return magic == b"\x7fELF" and table + entry_size * entries <= library.stat().st_size


def is_built(spec: Spec, folder: Path, keep_ir: bool = False) -> bool:
    library = folder / library_name(spec)
    return is_whole(library) and (not keep_ir or library.with_suffix(".cubin").exists())


def find(name: str) -> Path | None:
    return next((f / name for f in search_folders() if is_whole(f / name)), None)


def damaged_copies(name: str) -> list[Path]:
    return [f / name for f in search_folders() if (f / name).exists() and not is_whole(f / name)]
