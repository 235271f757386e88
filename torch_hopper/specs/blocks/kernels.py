"""The kernels that join parameters, of the dropout before LoRA's adapters, and of gated sums."""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, HALVES, Address, Long, Spec, ceil_div, runtime
from ..norm.kernels import NormParameterGradients

VECTOR = 8
"""The elements that a thread takes."""
JOINED_TENSORS = 6
"""Both matrices of three adapters."""


@dataclass(frozen=True)
class Join(Spec):
    """Rounds dense tensors of whole vectors to `dtype`, and stores them one after the other."""

    family = "blocks"
    kind = "join"
    kernel = "join:JoinKernel"
    choices = MappingProxyType({"source_dtype": FLOATS, "dtype": HALVES})

    source_dtype: str
    dtype: str
    _: KW_ONLY
    out: Address = runtime(0)
    sources: tuple[Long, ...] = runtime((0,) * JOINED_TENSORS)
    ends: tuple[Long, ...] = runtime((0,) * JOINED_TENSORS)
    """Of each in the result, in vectors."""
    count: int = runtime(0)
    longest: Long = runtime(0)
    """In vectors."""


@dataclass(frozen=True)
class AdapterDropout(Spec):
    """Between a matrix and its dense `[copies, rows, vectors]`, each with a mask of its own."""

    family = "blocks"
    choices = MappingProxyType({"dtype": HALVES})

    dtype: str
    _: KW_ONLY
    matrix: Address = runtime(0)
    stride: Long = runtime(0)
    stacked: Address = runtime(0)
    copies: int = runtime(0)
    rows: int = runtime(0)
    vectors: int = runtime(0)
    seed: Address = runtime(0)
    first_stream: int = runtime(0)
    """The number of the first copy's mask."""
    threshold: int = runtime(0)


@dataclass(frozen=True)
class SpreadDropped(AdapterDropout):
    """Copies what each mask keeps of the matrix."""

    kind = "adapter_dropout"
    kernel = "dropout:SpreadKernel"


@dataclass(frozen=True)
class SumDropped(AdapterDropout):
    """Its gradient: the matrix becomes the sum of what the masks keep of the copies."""

    kind = "adapter_dropout_backward"
    kernel = "dropout:SumKernel"


GATE_WARPS, GATE_COLUMNS, GATE_ROWS_IN_FLIGHT = 8, 32 * VECTOR, 4
_GATE_ROWS = GATE_WARPS * GATE_ROWS_IN_FLIGHT
_SUMMING_CTAS_PER_SM = 16


class Samples(NamedTuple):
    """[samples, rows, width]. Strides are in bytes."""

    address: Address = 0
    sample_stride: Long = 0
    stride: Long = 0


@dataclass(frozen=True)
class GatedPass(Spec):
    """Over a residual stream and an update to it, whose gate has a vector for each sample."""

    family = "blocks"
    choices = MappingProxyType({"dtype": HALVES, "stream_dtype": FLOATS})

    dtype: str
    """The update's."""
    stream_dtype: str
    _: KW_ONLY
    stream: Samples = runtime(Samples())
    update: Samples = runtime(Samples())
    gate: Samples = runtime(Samples())
    has_float32_gate: int = runtime(0)
    """Otherwise it has the update's dtype."""
    out: Samples = runtime(Samples())
    samples: int = runtime(0)
    rows: int = runtime(0)
    width: int = runtime(0)
    cta_rows: int = runtime(_GATE_ROWS)


@dataclass(frozen=True)
class GatedSum(GatedPass):
    kind = "gated_sum"
    kernel = "gated_sum:ForwardKernel"


@dataclass(frozen=True)
class GatedSumBackward(GatedPass):
    """`stream` is the sum's gradient, and `out` the update's. Without `sums`, no update is read."""

    kind = "gated_sum_backward"
    kernel = "gated_sum:BackwardKernel"

    sums: Address = runtime(0)
    """fp32 [CTAs down a sample, samples, width]: the parts of the gate's gradient."""

    def variants(self) -> list[Spec]:
        return [self, NormParameterGradients()]


def summed_rows(samples: int, rows: int, width: int, sms: int) -> int:
    """Of a CTA in the backward. More would leave the last wave thin, and fewer add to the sums."""
    steps = samples * ceil_div(rows, _GATE_ROWS) * ceil_div(width, GATE_COLUMNS)
    return _GATE_ROWS * ceil_div(steps, _SUMMING_CTAS_PER_SM * sms)
