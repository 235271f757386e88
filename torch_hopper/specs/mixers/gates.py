"""The elementwise kernels of hybrid layers: a scan's rates, and attention's output gate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from ..base import HALVES, Address, Long, Spec, runtime
from ..norm.kernels import NormParameterGradients
from .mamba2 import Floats
from .tensors import Rows

RATE_WARPS, RATE_ROWS = 4, 8
"""Of a CTA, and of a warp. A lane takes a column."""


@dataclass(frozen=True)
class _Rates(Spec):
    family = "mixers"

    rows: int = runtime(0)
    width: int = runtime(0)
    x: Floats = runtime(Floats())
    row_stride: Long = runtime(0)
    """In elements."""
    bias: Floats = runtime(Floats())
    log_rate: Floats = runtime(Floats())
    low: float = runtime(0.0)
    high: float = runtime(0.0)
    multiplies: int = runtime(0)


@dataclass(frozen=True)
class Rates(_Rates):
    kind = "mixer_rates"
    kernel = "gates:RatesForward"

    out: Address = runtime(0)
    rates: Address = runtime(0)


@dataclass(frozen=True)
class RatesBackward(_Rates):
    kind = "mixer_rates_backward"
    kernel = "gates:RatesBackward"

    grad_out: Address = runtime(0)
    grad_rates: Address = runtime(0)
    grad_x: Address = runtime(0)
    sums: Address = runtime(0)
    """fp32 [a warp's rows, 2, width padded to 8]: of the bias, and of the rate's logarithm."""

    def variants(self) -> Sequence[Spec]:
        return [self, NormParameterGradients()]


@dataclass(frozen=True)
class OutputGate(Spec):
    """`x * sigmoid(gate)`, or both its gradients. A thread takes a vector. Results are dense."""

    kind = "output_gate"
    family = "mixers"
    kernel = "gates:OutputGateKernel"
    choices = MappingProxyType({"dtype": HALVES})

    dtype: str
    is_backward: bool = False
    batch: int = runtime(0)
    length: int = runtime(0)
    heads: int = runtime(0)
    x: Rows = runtime(Rows())
    gate: Rows = runtime(Rows())
    grad_out: Rows = runtime(Rows())
    out: Address = runtime(0)
    grad_gate: Address = runtime(0)


def _both_ways(dtype: str) -> list[Spec]:
    return [OutputGate(dtype), OutputGate(dtype, is_backward=True)]


def core() -> list[Spec]:
    return [Rates(), RatesBackward(), *_both_ways("bfloat16")]


def rest() -> Iterator[Spec]:
    yield from _both_ways("float16")


def forecast(spec: Spec) -> list[Spec]:
    if isinstance(spec, OutputGate):
        return _both_ways(spec.dtype)
    return [RatesBackward()] if isinstance(spec, Rates) else []
