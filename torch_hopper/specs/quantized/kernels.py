"""Kernels that read quantised weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, HALVES, Address, Long, Spec, runtime
from .formats import FORMATS

VECTOR = 8
"""The elements that a thread dequantises at once, where they are aligned and share a scale."""
STEP_K = 32
"""Of one group of the GEMM's MMAs."""


class Weight(NamedTuple):
    """A batch of quantised matrices. Strides are in bytes, and the scales are contiguous."""

    data: Address = 0
    stride: Long = 0
    batch_stride: Long = 0
    batches: int = 1
    rows: int = 0
    columns: int = 0
    group: int = 0
    group_bits: int = 0
    """Its logarithm, if it is a power of two. Only ragged elements may have another group."""
    groups: int = 0
    """Of a row."""
    scales: Address = 0
    """Those in fp32. Under double quantisation, they are the scales of the scales."""
    scale_bytes: Address = 0
    """Exponents, or under double quantisation indices into `scale_values`."""
    scale_values: Address = 0
    scale_offset: Address = 0


class Rows(NamedTuple):
    """Of fp32, or of the kernel's dtype. Strides are in bytes."""

    address: Address = 0
    stride: Long = 0
    is_float32: int = 0


@dataclass(frozen=True)
class OnWeight(Spec):
    is_abstract = True
    family = "quantized"

    format: str
    dtype: str
    nested: bool = False
    """Whether the scales are quantised too."""
    weight: Weight = runtime(Weight())


@dataclass(frozen=True)
class Dequantize(OnWeight):
    kind = "dequantize"
    kernel = "dequantize:DequantizeKernel"
    choices = MappingProxyType({"format": tuple(FORMATS), "dtype": FLOATS})

    out: Address = runtime(0)
    """Contiguous."""
    width: int = runtime(VECTOR)
    """`VECTOR`, or 1."""


class Tiling(NamedTuple):
    warpgroups: int
    """Each takes 64 rows of the weight."""
    block_k: int


TILINGS = {16: Tiling(4, 256), 64: Tiling(4, 128), 128: Tiling(4, 64), 256: Tiling(2, 64)}
"""By the tokens of a tile."""


def scale_step(format: str) -> int:
    """The GEMM takes a new scale after so much of K, so a group must be a multiple of it."""
    return min(FORMATS[format].group or 64, 64)


@dataclass(frozen=True)
class QuantizedGemm(OnWeight):
    """`x @ weight.T + bias + addend`, for a weight with an even number of rows."""

    kind = "quantized_gemm"
    kernel = "gemm:QuantizedGemmKernel"
    choices = MappingProxyType({"format": tuple(FORMATS), "dtype": HALVES, "tokens": (*TILINGS,)})

    tokens: int = 16
    """Of a tile. They are the rows of `x`."""
    x: Rows = runtime(Rows())
    rows: int = runtime(0)
    ends: Address = runtime(0)
    """Where the rows of `x` end for each of the weight's batches, if it has several."""
    bias: Rows = runtime(Rows())
    """A row for each batch."""
    addend: Rows = runtime(Rows())
    out: Rows = runtime(Rows())
    """Under split-K, the splits' sums lie one below the other."""
    splits: int = runtime(1)
    split_k: int = runtime(0)
    """A multiple of `block_k` that leaves no split empty."""
    ctas: int = runtime(0)
    leaders: int = runtime(0)
    """So many CTAs take only their first tile, which is long. The others share all the rest."""

    @property
    def is_by_groups(self) -> bool:
        """Whether a lane widens all the elements of a scale."""
        return self.tiling.block_k == 256

    @property
    def tiling(self) -> Tiling:
        tiling = TILINGS[self.tokens]
        return tiling._replace(block_k=min(tiling.block_k, 128 * FORMATS[self.format].per_byte))

    @property
    def tile_rows(self) -> int:
        """Of the weight."""
        return 64 * self.tiling.warpgroups

    def variants(self) -> Sequence[Spec]:
        return [replace(self, tokens=tokens) for tokens in TILINGS]
