"""The kernel for the rows that belong to no packed sequence."""

from dataclasses import dataclass

from ..base import Long, Spec, runtime
from .tensors import Sequences

MOST_TENSORS = 6


@dataclass(frozen=True)
class ZeroOutside(Spec):
    """Zeroes the rows of contiguous tensors before the first boundary and after the last."""

    kind = "zero_outside"
    family = "mixers"
    kernel = "outside:ZeroOutsideKernel"

    sequences: Sequences = runtime(Sequences())
    ctas: int = runtime(1)
    addresses: tuple[Long, ...] = runtime((0,) * MOST_TENSORS)
    row_bytes: tuple[Long, ...] = runtime((0,) * MOST_TENSORS)
