"""The online softmax (Milakov and Gimelshein, arXiv:1805.02867) of a thread's two rows.

Only a row's first block looks for its max. Later ones keep that, and learn from their sums whether
it was too low. That is rare, and only then are the probabilities computed a second time.
A warp whose max has jumped, or whose first block shows a wide spread, is *wary* for the rest of
its tile: it looks at each block's max beforehand.

A probability is `2 ** (score * factor - offset)`, one FMA, whose offset is the rounded product of
the row max. Far from zero that rounding would overflow the power, so a *far* row subtracts its max
from the scores first. Between blocks it keeps the offset -inf, which always asks for a second time.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ...specs.base import HALVES
from ..common import ptx
from ..common.dsl import Boolean, Float32, Value, Var, select, when
from ..common.wgmma import Registers, row_of, row_values

Keep = Callable[[list[Value]], None]
"""Takes a block's probabilities. A second call replaces those of the first."""
Rescale = Callable[[list[Value]], None]
"""Takes each row's factor for its past, when its max rises."""
_FAR = 2.0**12
_WIDE_SPREAD, _LARGEST_RISE = 15.0, 9.0
"""In powers of 2."""


class Normaliser(NamedTuple):
    """Of a finished row. Its log-sum-exp is `base + rest`, where only a far row has a base."""

    factor: Value
    base: Value
    rest: Value


class _Origin(NamedTuple):
    """From which a row's powers count."""

    is_far: Value
    shift: Value
    offset: Value

    @property
    def kept_offset(self) -> Value:
        return select(self.is_far, -math.inf, self.offset)


class OnlineSoftmax:
    scale: Value
    """Of the current block's scores."""

    def __init__(self, dtype: str) -> None:
        # In e4m3, the largest probability starts at 2 ** lift, to use that type's short range.
        self._lift = 0.0 if dtype in HALVES else 6.0
        self._terms, self._limit = (32, 2.0**15) if dtype in HALVES else (6, 448.0)
        """A row max stays while no sum of so many terms passes the limit. Equal ones do not."""
        self._maxima, self._offsets = Registers(2, Float32(0)), Registers(2, Float32(0))
        self._sums = Registers(2, Float32(0))  # of this thread's columns only
        self._is_wary = Var(Boolean(False)) if dtype in HALVES else None  # e4m3 has no registers

    def _origin(self, row_max: Value, scale: Value) -> _Origin:
        """The offset stays finite, so hidden scores always give 0."""
        scaled = ptx.rounded_mul(row_max, scale * ptx.LOG2_E)
        is_far = (ptx.fabs(scaled) >= _FAR) & (row_max != -math.inf)
        offset = ptx.fmax(select(is_far, 0.0, scaled) - self._lift, -ptx.FLOAT_MAX)
        return _Origin(is_far, select(is_far, row_max, 0.0), offset)

    def _run_sums(
        self, scores: Sequence[Value], offsets: list[Value], keep: Keep
    ) -> list[list[Value]]:
        """For each row, the sums of runs of its probabilities."""
        factor, terms = self.scale * ptx.LOG2_E, self._terms
        powers = [ptx.exp2(ptx.fma(s, factor, -offsets[row_of(i)])) for i, s in enumerate(scores)]
        rows = [row_values(powers, row) for row in range(2)]
        keep(powers)
        return [[_total(row[i : i + terms]) for i in range(0, len(row), terms)] for row in rows]

    def restart(self, scores: Registers) -> None:
        """Begin new rows with their first block, which `add_first` must get next."""
        maxima = _thread_maxima(scores.get())
        self._maxima.set(_across_lanes(maxima))
        if self._is_wary:
            self._is_wary.set(self._exceeds(self._maxima.get(), _seen(maxima), _WIDE_SPREAD))
        self._first = [self._origin(row_max, self.scale) for row_max in self._maxima.get()]
        with when(ptx.any_lane(self._first[0].is_far | self._first[1].is_far)):
            scores.set(_shifted(scores.get(), self._first))

    def _exceeds(self, highs: list[Value], lows: list[Value], powers: float) -> Value:
        """In any row of the warp."""
        gap = ptx.fmax(*map(operator.sub, highs, lows))
        return ptx.any_lane(gap * (self.scale * ptx.LOG2_E) > powers)

    def _new_maxima(self, scores: Sequence[Value]) -> list[Value]:
        return list(map(ptx.fmax, _across_lanes(_thread_maxima(scores)), self._maxima.get()))

    def _raise_to(self, maxima: list[Value], sums: list[Value], rescale: Rescale) -> list[_Origin]:
        old, new = ([self._origin(m, self.scale) for m in x] for x in (self._maxima.get(), maxima))
        factors = list(map(self._decay, old, new))
        rescale(factors)
        self._maxima.set(maxima)
        self._offsets.set([origin.kept_offset for origin in new])
        self._sums.set(list(map(operator.mul, sums, factors)))
        return new

    @property
    def is_wary(self) -> Value:
        return self._is_wary.get() if self._is_wary else False

    def look_ahead(self, scores: Sequence[Value], rescale: Rescale) -> None:
        """Before `add`."""
        if self._is_wary:
            with when(self.is_wary):
                maxima = self._new_maxima(scores)
                with when(self._exceeds(maxima, self._maxima.get(), _LARGEST_RISE)):
                    self._raise_to(maxima, self._sums.get(), rescale)

    def add_first(self, scores: Sequence[Value], keep: Keep) -> None:
        offsets = [origin.offset for origin in self._first]
        self._sums.set(list(map(_total, self._run_sums(scores, offsets, keep))))
        self._offsets.set([origin.kept_offset for origin in self._first])

    def add(self, scores: Sequence[Value], keep: Keep, rescale: Rescale) -> None:
        """A further block."""
        sums, runs = self._sums.get(), self._run_sums(scores, self._offsets.get(), keep)
        self._sums.set(list(map(sum, runs, sums)))
        with when(ptx.any_lane(~(reduce(ptx.fmax_nan, runs[0] + runs[1]) <= self._limit))):
            maxima = self._new_maxima(scores)
            if self._is_wary:
                self._is_wary.set(self._exceeds(maxima, _seen(self._maxima.get()), _LARGEST_RISE))
            new = self._raise_to(maxima, sums, rescale)
            runs = self._run_sums(_shifted(scores, new), [origin.offset for origin in new], keep)
            self._sums.set(list(map(sum, runs, self._sums.get())))

    def _decay(self, old: _Origin, new: _Origin) -> Value:
        """A row that has seen nothing yet must not get an infinite one."""
        power = ptx.fma(old.shift - new.shift, self.scale * ptx.LOG2_E, old.offset - new.offset)
        return ptx.exp2(ptx.fmin(power, 0.0))

    def state(self) -> list[tuple[Value, Value]]:
        return list(zip(self._maxima.get(), self._sums.get(), strict=True))

    def normaliser(self, state: tuple[Value, Value], scale: Value) -> Normaliser:
        origin, total = self._origin(state[0], scale), ptx.lanes_reduce(operator.add, state[1], 4)
        factor = select(total == 0, 0.0, ptx.reciprocal(total))
        return Normaliser(
            factor, origin.shift * scale, (ptx.log2(total) + origin.offset) * math.log(2)
        )


def _thread_maxima(scores: Sequence[Value]) -> list[Value]:
    return [ptx.tree_reduce(ptx.fmax, row_values(scores, row)) for row in range(2)]


def _seen(maxima: list[Value]) -> list[Value]:
    """No rise counts from a row that has seen nothing."""
    return [select(x == -math.inf, math.inf, x) for x in maxima]


def _across_lanes(maxima: list[Value]) -> list[Value]:
    return [ptx.lanes_reduce(ptx.fmax, row_max, 4) for row_max in maxima]


def _shifted(scores: Sequence[Value], origins: list[_Origin]) -> list[Value]:
    return [score - origins[row_of(i)].shift for i, score in enumerate(scores)]


def _total(values: Sequence[Value]) -> Value:
    return reduce(operator.add, values)


def add_sink(factor: Value, lse: Value, sink: Value) -> tuple[Value, Value]:
    """A row's factor and log-sum-exp with one more logit in the denominator."""
    larger = ptx.fmax(ptx.fmax(lse, sink), -ptx.FLOAT_MAX)
    keys = ptx.exp2((lse - larger) * ptx.LOG2_E)
    total = keys + ptx.exp2((sink - larger) * ptx.LOG2_E)
    share = select(total == 0, 0.0, keys * ptx.reciprocal(total))
    return factor * share, ptx.fma(ptx.log2(total), math.log(2), larger)
