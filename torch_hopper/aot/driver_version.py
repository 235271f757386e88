"""Whether NVIDIA's driver can run the kernels. Versions are of CUDA, as `nvidia-smi` shows them."""

import ctypes
from functools import cache
from pathlib import Path

from .store import KernelError

Version = tuple[int, int]
OLDEST = 12, 8
"""At each first launch, the DSL's runtime asks for `cuKernelGetAttribute` as of this version."""
CUDA_13 = 13, 0
_FIRST_RELEASES = {OLDEST: 570, CUDA_13: 580}
_CUDA_13_CUBIN = b"\x7fELF\x02\x01\x01\x41\x08"


@cache
def installed() -> Version | None:
    """None without a driver. Asking does not start CUDA."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return number.value // 1000, number.value % 1000 // 10


def needed_by(library: Path) -> Version:
    """With its `cu13` extra, as vLLM and SGLang install it, the DSL compiles for CUDA 13."""
    return CUDA_13 if _CUDA_13_CUBIN in library.read_bytes() else OLDEST


def require(needed: Version = OLDEST, by: Path | str = "torch_hopper") -> None:
    if (found := installed()) and found < needed:
        raise KernelError(
            f"the NVIDIA driver is too old: it supports CUDA {found[0]}.{found[1]}, but {by} needs"
            f" CUDA {needed[0]}.{needed[1]}, which is driver {_FIRST_RELEASES[needed]} or later"
        )
