"""The kernels of Muon, and how the Newton-Schulz iteration is divided into runs.

A step is `X = p(R) X`, with the Gram matrix `R = X X'` and `p(R) = a + b R + c R R`. The next Gram
matrix is also `p(R) R p(R)`. So a run of steps can multiply its polynomials together on small
symmetric matrices alone, and touch a wide X only at its start and its end.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import product
from types import MappingProxyType

from ..base import FLOATS, Address, Long, Spec, runtime
from ..gemm import parts
from ..gemm.kernels import Gemm

Triple = tuple[float, float, float]
_LEAST_ASPECT = 1.25
"""At a square, runs need as many FLOPs as single steps, and more of them are in triangles."""
_MOST_GAIN = 48
"""Rounding leaves R with negative eigenvalues, which grow as the square of a run's gain."""
_MOST_FIRST_GAIN = 20
"""The first run holds its gain apart, and subtracts most of it again where a few rows dominate."""


def runs_of(steps: Sequence[Triple], rows: int, columns: int) -> list[list[Triple]]:
    """The shortest comes first, as the spectrum is most uneven at the start."""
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
    """What it multiplies a small singular value by."""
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


def _gemm(dtype: str, layout: tuple[bool, bool], *epilogue: parts.Step) -> Gemm:
    a, b = (parts.TmaLoader(dtype, transposed) for transposed in layout)
    is_symmetric = isinstance(epilogue[-1], parts.MirroredStore)
    scheduler = parts.Triangular() if is_symmetric else parts.Batched()
    return Gemm(a, b, (parts.Scale(), parts.Addend(), *epilogue), scheduler, tile="128x128p")


def symmetric(dtype: str, out_dtype: str, layout: tuple[bool, bool] = (False, False)) -> Gemm:
    steps = parts.BatchScale(), parts.ShiftDiagonal(), parts.MirroredStore(out_dtype)
    return _gemm(dtype, layout, *steps)


def kernels(dtype: str) -> Iterator[Spec]:
    """Those of Muon, and those of `newton_schulz` on a 16-bit `dtype`, but for their variants."""
    yield from (kind(weights) for kind in (AdvanceMomentum, ApplyUpdate) for weights in FLOATS)
    for source, result in product(dict.fromkeys((dtype, "float16")), repeat=2):
        yield symmetric(source, result)
        yield symmetric(source, result, (True, True))
        for layout in (False, False), (False, True):
            yield _gemm(source, layout, parts.BatchScale(), parts.Store(result))
