"""The few symbols that every kernel library needs from the DSL's runtime.

They come from the installed DSL, or from the small library that `build --standalone` links.
NVIDIA's licence does not grant passing either on, so the wheel holds neither.
"""

import ctypes
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from . import driver_version
from .store import ARCHITECTURE, KernelError, damaged_copies, find
from .toolchain import compiler_libraries, link

STANDALONE = f"runtime-{ARCHITECTURE}.so"
_CUDA_RUNTIME = "libcudart.so.13"
# DSL 4.8 has this in its shared runtime, but not in the archive.
_ERROR_REPORTER = """
const char *cudaGetErrorName(int status);
__attribute__((weak)) void CuteDSLRT_TVMFFISetRaisedCudaError(
    void (*set_error)(const char *kind, const char **parts, int count), int status) {
  const char *parts[] = {"CUDA error: ", cudaGetErrorName(status)};
  set_error("RuntimeError", parts, 2);
}
"""


def build_standalone(folder: Path) -> None:
    archive = compiler_libraries() / "libcuda_dialect_runtime_static.a"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=folder) as scratch:
        library, source = Path(scratch, STANDALONE), Path(scratch, "errors.c")
        source.write_text(_ERROR_REPORTER)
        link(library, "-fPIC", source, "-Wl,--whole-archive", archive, "-Wl,--no-whole-archive")
        library.replace(folder / STANDALONE)


def locate() -> Path:
    """The DSL's runtime comes first, because it works beside a torch for any CUDA version."""
    try:
        return compiler_libraries() / "libcute_dsl_runtime.so"
    except KernelError as error:
        if standalone := find(STANDALONE):
            return standalone
        damage = "".join(f" {path} is damaged." for path in damaged_copies(STANDALONE))
        raise KernelError(
            f"kernels cannot be loaded: {error}.{damage} Install it, or point TORCH_HOPPER_KERNELS"
            " at a folder made by `python -m torch_hopper build --standalone --out DIR`"
        ) from None


@cache
def load() -> None:
    library = locate()
    if library.name == STANDALONE:
        driver_version.require(driver_version.CUDA_13, library)
        try:
            ctypes.CDLL(_CUDA_RUNTIME, ctypes.RTLD_GLOBAL)  # the copy that torch has loaded
        except OSError as error:
            raise KernelError(f"{library} needs a torch built for CUDA 13: {error}") from error
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
