"""The kernels of the short causal convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from ..base import FLOATS, HALVES, Address, Spec, ceil_div, runtime
from ..norm.kernels import NormParameterGradients
from .outside import ZeroOutside
from .tensors import Rows, Sequences

MAX_TAPS = 8
ACTIVATIONS = "none", "silu"
THREADS = 128
_CTAS_PER_SM = 8
"""Pieces are short enough for so many, where the rows allow it."""


class Parts(NamedTuple):
    """Up to three tensors, as if they lay side by side."""

    first: Rows = Rows()
    second: Rows = Rows()
    third: Rows = Rows()


@dataclass(frozen=True)
class Convolution(Spec):
    """A CTA takes one *piece* of a sequence: some rows of some channels."""

    family = "mixers"
    choices = MappingProxyType(
        {"dtype": FLOATS, "taps": range(1, MAX_TAPS + 1), "activation": ACTIVATIONS}
    )
    piece_range: ClassVar[tuple[int, int]]

    dtype: str
    taps: int
    activation: str = "none"
    is_gated: bool = False
    """Then `before` multiplies the input, and `gate` the output. There are no states."""
    sequences: Sequences = runtime(Sequences())
    piece_rows: int = runtime(0)
    slots: int = runtime(0)
    x: Rows = runtime(Rows())
    before: Rows = runtime(Rows())
    gate: Rows = runtime(Rows())
    weight: Address = runtime(0)
    bias: Address = runtime(0)
    has_float32_parameters: int = runtime(0)
    state: Address = runtime(0)

    @property
    def vector(self) -> int:
        """The channels of a thread."""
        return 8 if self.dtype in HALVES and self.taps <= 4 else 4

    def piece_rows_for(self, rows: int, channels: int, sms: int) -> int:
        shortest, longest = self.piece_range
        pieces = ceil_div(_CTAS_PER_SM * sms, ceil_div(channels, THREADS * self.vector))
        return min(max(ceil_div(rows, pieces), shortest), longest)


@dataclass(frozen=True)
class ConvolutionForward(Convolution):
    kind = "causal_conv1d_forward"
    kernel = "convolution:Forward"
    piece_range = 16, 64

    out: Rows = runtime(Rows())
    final_state: Address = runtime(0)

    def variants(self) -> Sequence[Spec]:
        return [self, ZeroOutside()]


@dataclass(frozen=True)
class ConvolutionBackward(Convolution):
    kind = "causal_conv1d_backward"
    kernel = "convolution:Backward"
    piece_range = 32, 256

    grad_out: Parts = runtime(Parts())
    grad_final_state: Address = runtime(0)
    grad_x: Rows = runtime(Rows())
    grad_before: Rows = runtime(Rows())
    grad_gate: Rows = runtime(Rows())
    grad_state: Address = runtime(0)
    weight_sums: Address = runtime(0)
    """fp32 [slot, channel, tap]."""
    bias_sums: Address = runtime(0)

    def variants(self) -> Sequence[Spec]:
        return [self, NormParameterGradients(), ZeroOutside()]


def _both_ways(dtype: str, taps: int, activation: str, is_gated: bool = False) -> list[Spec]:
    ways = ConvolutionForward, ConvolutionBackward
    return [way(dtype, taps, activation, is_gated) for way in ways]


def core() -> list[Spec]:
    short = (spec for gated in (False, True) for spec in _both_ways("bfloat16", 3, "none", gated))
    return [*_both_ways("bfloat16", 4, "silu"), *short]


def rest() -> Iterator[Spec]:
    common = product(FLOATS, (2, 3, 4), ACTIVATIONS)
    for fields in [*common, *product(["bfloat16"], (1, 5, 6, 7, 8), ["silu"])]:
        yield from _both_ways(*fields)
    for dtype in HALVES:
        yield from _both_ways(dtype, 3, "none", is_gated=True)


def forecast(spec: Spec) -> list[Spec]:
    if isinstance(spec, ConvolutionForward):
        return _both_ways(spec.dtype, spec.taps, spec.activation, spec.is_gated)
    return []
