"""Norm kernels.

The division of a row among threads is a run-time argument, so two serve all widths.
"""

from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from .base import FLOATS, ITEM_BYTES, SHARED_BYTES, Long, Spec

MAX_WIDTH = 262_144
MAX_ROWS = 2**31 - 2**20
MAX_THREADS = 512
MAX_CLUSTER = 16


class Rows(NamedTuple):
    """Where a [outer, middle, inner, width] tensor lies. Strides are in bytes."""

    address: Long = 0
    outer_stride: Long = 0
    middle_stride: Long = 0
    inner_stride: Long = 0


class Parameter(NamedTuple):
    """The address of a weight or bias, by its dtype. Where both are 0, it is absent."""

    in_input_dtype: Long = 0
    in_float32: Long = 0


class Geometry(NamedTuple):
    row_threads: int
    """The threads of a block that share a row: a power of two, or a multiple of 32."""
    block_rows: int
    cluster: int
    """The blocks that share a row."""


class Problem(NamedTuple):
    rows: int
    middle: int
    inner: int
    width: int
    eps: float
    weight_offset: float


class Tiling(NamedTuple):
    elements: int
    """Of a row, for each thread."""
    block_threads: int
    """What a block is filled up to with further rows."""
    stages: int = 0
    lanes: int = 8
    """The threads whose vectors are neighbours."""


@dataclass(frozen=True)
class Norm(Spec):
    family = "norm"
    choices = MappingProxyType(
        {"dtype": FLOATS, "out_dtype": FLOATS, "residual": ("none", *FLOATS)}
    )

    dtype: str
    out_dtype: str
    centred: bool = False
    """LayerNorm, and not RMSNorm."""
    residual: str = "none"
    """The residual's dtype."""
    wide: bool = False
    """For rows that may span a cluster."""

    @property
    def source_dtype(self) -> str:
        """Of the values that are normalised."""
        return self.dtype if self.residual == "none" else self.residual

    @property
    def vector(self) -> int:
        """Elements in an access. Neighbouring threads must touch neighbouring bytes."""
        return 4 if "float32" in (self.dtype, self.out_dtype, self.residual) else 8

    @property
    def tiling(self) -> Tiling:
        raise NotImplementedError

    def relatives(self) -> list[Spec]:
        return [replace(self, wide=wide) for wide in (False, True)]


@dataclass(frozen=True)
class NormForward(Norm):
    kind = "norm_forward"
    kernel = "forward:Forward"

    @property
    def tiling(self) -> Tiling:
        elements = 32 if self.wide or self.residual == "none" else 16
        return Tiling(elements, 256, lanes=32 if self.wide else 4 if self.vector == 8 else 8)


@dataclass(frozen=True)
class NormBackward(Norm):
    kind = "norm_backward"
    kernel = "backward:Backward"

    @property
    def staged_dtypes(self) -> list[str]:
        """Of the normalised values, the output's gradient, and the residual output's gradient."""
        return [self.source_dtype, self.out_dtype, *[self.residual] * (self.residual != "none")]

    @property
    def tiling(self) -> Tiling:
        elements = 32 if self.wide else 16
        stage = MAX_THREADS * elements * sum(ITEM_BYTES[dtype] for dtype in self.staged_dtypes)
        return Tiling(
            elements,
            MAX_THREADS,
            min((SHARED_BYTES - 4096) // stage, 3 if self.wide and not self.centred else 2),
        )

    def relatives(self) -> list[Spec]:
        return [*super().relatives(), NormParameterGradients()]


@dataclass(frozen=True)
class NormParameterGradients(Spec):
    """Adds up the blocks' sums."""

    kind = "norm_parameter_gradients"
    family = "norm"
    kernel = "parameter_gradients:ParameterGradients"


@cache
def plan(
    direction: type[Norm], variant: tuple[str, str, bool, str], width: int
) -> tuple[Norm, Geometry]:
    spec = direction(*variant)
    if width > MAX_THREADS * spec.tiling.elements:
        spec = replace(spec, wide=True)
    return spec, geometry(spec.tiling, width)


def geometry(tiling: Tiling, width: int) -> Geometry:
    threads = -(-width // (tiling.elements * tiling.lanes)) * tiling.lanes
    cluster = 1 << ((threads - 1) // MAX_THREADS).bit_length()
    threads = (
        1 << (threads - 1).bit_length() if threads <= 32 else -(-threads // (32 * cluster)) * 32
    )
    rows = min(max(round(tiling.block_threads / threads), 1), MAX_THREADS // threads)
    return Geometry(threads, 1 if cluster > 1 else rows, cluster)


def resident_clusters(cluster: int, processors: int) -> int:
    """A cluster must lie within one group of 16 to 18 SMs, and a few groups have lost some."""
    return processors // cluster if cluster <= 2 else max(int(0.92 * processors) // cluster, 1)
