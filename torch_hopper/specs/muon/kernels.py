"""The kernels of Muon, and how the Newton-Schulz iteration is divided into runs.

A step is `X = p(R) X`, with the Gram matrix `R = X X'` and `p(R) = a + b R + c R R`. The next Gram
matrix is also `p(R) R p(R)`. So a run of steps can multiply its polynomials together on small
symmetric matrices alone, and touch a wide X only at its start and its end.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

from ..base import FLOATS, Address, Long, Spec, runtime

Triple = tuple[float, float, float]
_LEAST_ASPECT = 1.25
"""At a square, runs need as many FLOPs as single steps, and more of them are in triangles."""
_MOST_GAIN = 48
"""Rounding leaves R with negative eigenvalues, which grow as the square of a run's gain."""
_MOST_FIRST_GAIN = 20
"""The first run holds its gain apart, and subtracts most of it again where a few rows dominate."""


def runs_of(steps: Sequence[Triple], rows: int, columns: int) -> list[list[Triple]]:
    """The shortest run comes first, as the spectrum is most uneven at the start."""
    if max(rows, columns) < _LEAST_ASPECT * min(rows, columns):
        return [[step] for step in steps]
    runs: list[list[Triple]] = []
    for step in reversed(steps):
        if runs and abs(gain_of([step, *runs[0]])) <= _MOST_GAIN:
            runs[0].insert(0, step)
        else:
            runs.insert(0, [step])
    if runs and len(runs[0]) > 1 and abs(gain_of(runs[0])) > _MOST_FIRST_GAIN:
        return [runs[0][:1], runs[0][1:], *runs[1:]]
    return runs


def gain_of(run: Sequence[Triple]) -> float:
    """What the run multiplies a small singular value by."""
    return math.prod(a for a, _, _ in run)


@dataclass(frozen=True)
class WeightPass(Spec):
    """Over dense, aligned tensors of `dtype`. A thread takes 16 bytes. `update` is bf16."""

    family = "muon"
    choices = MappingProxyType({"dtype": FLOATS})

    dtype: str
    _: KW_ONLY
    vectors: Long = runtime(0)
    update: Address = runtime(0)


@dataclass(frozen=True)
class AdvanceMomentum(WeightPass):
    """Moves the buffer towards the gradient. The update lies `lookahead` of the way back."""

    kind = "muon_momentum"
    kernel = "passes:AdvanceMomentumKernel"

    buffer: Address = runtime(0)
    grad: Address = runtime(0)
    rate: float = runtime(0.0)
    lookahead: float = runtime(0.0)


@dataclass(frozen=True)
class ApplyUpdate(WeightPass):
    """`weight -= lr * (decay * weight + ratio * update)`, with an fp32 `lr` on the device."""

    kind = "muon_update"
    kernel = "passes:ApplyUpdateKernel"

    weight: Address = runtime(0)
    lr: Address = runtime(0)
    decay: float = runtime(0.0)
    ratio: float = runtime(0.0)
