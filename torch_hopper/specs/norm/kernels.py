"""Norm kernels.

The division of a row among threads is a run-time argument, so three variants serve all widths.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import ClassVar, NamedTuple, TypeVar

from ..base import FLOATS, ITEM_BYTES, SHARED_BYTES, Address, Long, Spec, runtime

_Norm = TypeVar("_Norm", bound="Norm")
MAX_WIDTH = 262_144
MAX_ROWS = 2**31 - 2**20
MAX_THREADS = 512
MAX_CLUSTER = 16
SUMS_BYTES = 2048
"""The shared memory through which a row's threads add up."""
_PREFETCHED_SECONDS, _REQUESTED_SECONDS = 0.75e-6, 2e-6
"""Bytes in flight, as time at the memory's peak rate. The same times suit an H100 and an H200."""


class Rows(NamedTuple):
    """An [outer, middle, inner, width] tensor, with strides in bytes."""

    address: Address = 0
    outer: Long = 0
    middle: Long = 0
    inner: Long = 0


class Geometry(NamedTuple):
    row_threads: int = 0
    """The threads of a CTA that share a row: a power of two, or a multiple of 32."""
    cta_rows: int = 0
    cluster: int = 0
    """The CTAs that share a row."""


class Problem(NamedTuple):
    rows: int = 0
    middle: int = 0
    inner: int = 0
    width: int = 0
    per_element: float = 0.0
    """1 over the width."""
    eps: float = 0.0
    weight_offset: float = 0.0
    has_float32_parameters: int = 0
    """Otherwise weight and bias have the input's dtype."""


class Tiling(NamedTuple):
    elements: int
    """Of a row, for each thread."""
    cta_threads: int
    """A CTA takes further rows until it has about so many threads."""
    lanes: int = 8
    """The threads whose vectors are neighbours. A row has at least so many."""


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
    by_element: bool = False
    """For narrow rows whose width is no multiple of 8. The others are padded."""
    problem: Problem = runtime(Problem())
    geometry: Geometry = runtime(Geometry())
    source: Rows = runtime(Rows())
    weight: Address = runtime(0)

    @property
    def input_dtypes(self) -> list[str]:
        return [self.dtype, self.residual][: 1 + (self.residual != "none")]

    @property
    def has_bias(self) -> bool:
        return self.centred

    @property
    def source_dtype(self) -> str:
        """Of the values that are normalised."""
        return self.dtype if self.residual == "none" else self.residual

    @property
    def vector(self) -> int:
        """Elements in an access. Neighbouring threads must touch neighbouring bytes."""
        if self.by_element:
            return 1
        return 4 if "float32" in (self.dtype, self.out_dtype, self.residual) else 8

    @property
    def tiling(self) -> Tiling:
        raise NotImplementedError

    def variants(self) -> list[Spec]:
        forms = (False, False), (True, False), (False, True)
        return [replace(self, wide=wide, by_element=by_element) for wide, by_element in forms]

    def validate(self) -> None:
        super().validate()
        self.require(not (self.wide and self.by_element), "wide rows are padded")


@dataclass(frozen=True)
class NormForward(Norm):
    kind = "norm_forward"
    kernel = "forward:Forward"
    adds_last: ClassVar[bool] = False
    """Whether the residual is added to the result, and not to the input."""

    addend: Rows = runtime(Rows())
    """The residual."""
    bias: Address = runtime(0)
    out: Address = runtime(0)
    residual_out: Address = runtime(0)
    rows_ahead: int = runtime(0)
    row_scales: Address = runtime(0)
    """In the place of `out`, an fp32 factor for each row."""

    @property
    def can_give_scales(self) -> bool:
        return self == NormForward(self.dtype, self.dtype) and self.dtype != "float32"

    @property
    def tiling(self) -> Tiling:
        if self.wide or self.by_element:
            return Tiling(32 if self.wide else 16, 256, lanes=32)
        if self.residual != "none":
            return Tiling(16, 256)
        return Tiling(32, 256, lanes=4 if self.vector == 8 else 8)


@dataclass(frozen=True)
class NormThenAdd(NormForward):
    """`residual + norm(input)`. Its backward is that of a norm without a residual."""

    kind, adds_last = "norm_then_add", True

    @property
    def source_dtype(self) -> str:
        return self.dtype

    def validate(self) -> None:
        super().validate()
        self.require(self.residual == self.out_dtype, "the result has the residual's dtype")


@dataclass(frozen=True)
class NormBackward(Norm):
    kind = "norm_backward"
    kernel = "backward:Backward"

    grad_out: Rows = runtime(Rows())
    grad_residual_out: Rows = runtime(Rows())
    grad_source: Address = runtime(0)
    grad_input: Address = runtime(0)
    """The same in the input's dtype, where that differs."""
    sums: Address = runtime(0)
    """[clusters, 1 or 2, width]: each cluster's part of the parameters' gradients."""
    clusters: int = runtime(0)
    stages: int = runtime(0)

    @property
    def staged_dtypes(self) -> list[str]:
        """Of the normalised values, the output's gradient, and the residual output's gradient."""
        return [self.source_dtype, self.out_dtype, *[self.residual] * (self.residual != "none")]

    @property
    def staged_tensors(self) -> tuple[Rows, ...]:
        return (self.source, self.grad_out, self.grad_residual_out)[: len(self.staged_dtypes)]

    @property
    def tiling(self) -> Tiling:
        return Tiling(32 if self.wide else 16, MAX_THREADS, lanes=32 if self.by_element else 8)

    @property
    def staged_bytes(self) -> int:
        """For each element."""
        return sum(ITEM_BYTES[dtype] for dtype in self.staged_dtypes)

    @property
    def _room(self) -> int:
        """The bytes of shared memory for each element of a CTA."""
        return (SHARED_BYTES - SUMS_BYTES) // (MAX_THREADS * self.tiling.elements)

    @property
    def weight_home(self) -> str:
        """Global memory comes last: its loads would queue behind those of the next rows."""
        if not (self.wide and self.has_bias):
            return "registers"
        return "shared" if self.staged_bytes + 4 <= self._room else "global"

    @property
    def max_stages(self) -> int:
        return min((self._room - 4 * (self.weight_home == "shared")) // self.staged_bytes, 4)

    def variants(self) -> list[Spec]:
        return [*super().variants(), NormParameterGradients()]


class Target(NamedTuple):
    address: Address = 0
    dtype: int = 0
    """An index into `FLOATS`."""


@dataclass(frozen=True)
class NormParameterGradients(Spec):
    """Adds up the CTAs' sums."""

    kind = "norm_parameter_gradients"
    family = "norm"
    kernel = "parameter_gradients:ParameterGradients"

    sums: Address = runtime(0)
    clusters: int = runtime(0)
    parameters: int = runtime(0)
    width: int = runtime(0)
    grad_weight: Target = runtime(Target())
    grad_bias: Target = runtime(Target())


def goes_by_element(width: int) -> bool:
    return width % 8 != 0 and width <= 16 * MAX_THREADS


@cache
def plan(
    direction: type[_Norm], variant: tuple[str, str, bool, str], width: int
) -> tuple[_Norm, Geometry]:
    spec = direction(*variant, by_element=goes_by_element(width))
    if width > MAX_THREADS * spec.tiling.elements:
        spec = replace(spec, wide=True)
    return spec, geometry(spec.tiling, width)


def geometry(tiling: Tiling, width: int) -> Geometry:
    threads = -(-width // (tiling.elements * tiling.lanes)) * tiling.lanes
    cluster = 1 << ((threads - 1) // MAX_THREADS).bit_length()
    threads = (
        1 << (threads - 1).bit_length() if threads <= 32 else -(-threads // (32 * cluster)) * 32
    )
    rows = min(max(round(tiling.cta_threads / threads), 1), MAX_THREADS // threads)
    return Geometry(threads, 1 if cluster > 1 else rows, cluster)


def rows_ahead(spec: Norm, width: int, memory_rate: float) -> int:
    """How far the forward prefetches. Much further ahead, the L2 would evict lines unread."""
    row_bytes = width * sum(ITEM_BYTES[dtype] for dtype in spec.input_dtypes)
    return math.ceil(_PREFETCHED_SECONDS * memory_rate / row_bytes)


def pipeline(
    spec: NormBackward,
    geometry: Geometry,
    rows: int,
    width: int,
    sms: int,
    memory_rate: float,
) -> tuple[int, int]:
    """The backward's clusters and stages.

    Memory is fastest with just enough requests to keep it busy: a quarter more cost 4%.
    """
    _, cta_rows, cluster = geometry
    resident = _resident_clusters(cluster, sms)
    row_groups = -(-rows // cta_rows)
    if spec.by_element:
        return min(resident, row_groups), 2
    wanted = _REQUESTED_SECONDS * memory_rate / (cta_rows * width * spec.staged_bytes)
    stages = 1 if spec.wide and wanted < 1.05 * resident else max(round(wanted / resident), 2)
    stages = min(stages, spec.max_stages)
    # Fewer CTAs must keep up with the arithmetic, and gain nothing on what fits the L2.
    if stages > 1 and 0.72 * resident < wanted / stages < resident and row_groups > 6 * wanted:
        return round(wanted / stages), stages
    return min(resident, row_groups), stages


def _resident_clusters(cluster: int, sms: int) -> int:
    """A cluster must lie within one group of 16 to 18 SMs, and a few groups have lost some."""
    return sms // cluster if cluster <= 2 else max(int(0.92 * sms) // cluster, 1)
