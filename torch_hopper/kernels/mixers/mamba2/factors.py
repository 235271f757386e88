"""The step sizes of a head, and the decays that follow from them."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from ....specs.base import FLOATS, HALVES
from ....specs.mixers.mamba2 import Floats, Problem
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, select
from ...common.register_tiles import PerColumn, PerRow
from ..sequences import Span

RESET = -130.0
"""A log2 of a decay that gives exactly 0. Lower ones would swamp the prefix sums."""


def load_floats(places: Sequence[tuple[Value, Value]], dtype: Value) -> list[Value]:
    """Each from its address if its guard holds, or else 0. `dtype` is an index into `FLOATS`."""
    is_wide = dtype == FLOATS.index("float32")
    loaded = [
        (
            ptx.load_element("global", at, 2, exists & ~is_wide),
            ptx.load("global", at, Float32, 1, exists & is_wide)[0],
        )
        for at, exists in places
    ]
    return [
        select(is_wide, wide, select(dtype == 0, *(ptx.unpack([bits], half)[0] for half in HALVES)))
        for bits, wide in loaded
    ]


def of_head(vector: Floats, head: Value) -> Value:
    size = select(vector.dtype == FLOATS.index("float32"), Int32(4), 2)
    address = ptx.advanced(vector.address, (head, size))
    return load_floats([(address, vector.address != 0)], vector.dtype)[0]


def log2_rate(problem: Problem, head: Value) -> Value:
    """Finite, so that a step of 0 decays nothing."""
    return ptx.fmax_nan(of_head(problem.a, head) * ptx.LOG2_E, -ptx.FLOAT_MAX)


def load_steps(
    problem: Problem, span: Span, position: Value, head: Value, tokens: int
) -> list[Value]:
    """This lane's share of dt for so many tokens. It is 0 past the sequence's end."""
    share = tokens // 32
    first = position + share * ptx.lane_index()
    address = span.address(problem.dt, first, head)
    places = [
        (ptx.advanced(address, (i, problem.dt.row_stride)), first + i < span.length)
        for i in range(share)
    ]
    return load_floats(places, problem.dt_dtype)


def running_sums(values: Sequence[Value]) -> list[Value]:
    """Over a warp's tokens: the sum before this lane's, and those up to each of its own."""
    through = ptx.prefix_sum(sum(values[1:], values[0]))
    before = select(ptx.lane_index() > 0, ptx.shuffle(through, 1, "up"), 0.0)
    return list(accumulate(values, initial=before))


class Factor(IntEnum):
    LOG = 0
    """A row's less a column's is the log2 of the decay between them."""
    READ = 1
    """The decay of the state that a token reads."""
    WRITE = 2
    """The weight of a token in the next state."""
    STEP = 3
    """dt belongs to the earlier token of a pair."""
    COLUMN_STEP = WRITE
    """In its place, for the gradients: dt if a column is the earlier token, and else 1."""


class Factors(NamedTuple):
    """In shared memory: an fp32 of each kind for each token, and the decay over all of them."""

    address: Value
    tokens: int

    @property
    def size(self) -> int:
        return 4 * len(Factor) * self.tokens + 16

    def stage(self, index: Value) -> "Factors":
        return self._replace(address=self.address + index * self.size)

    def _first(self, factor: int, token: int = 0) -> Value:
        return self.address + 4 * (factor * self.tokens + token)

    def write(
        self,
        steps: Sequence[Value],
        rate: Value,
        is_reversed: Value,
        has_column_steps: bool = False,
    ) -> None:
        """By one warp."""
        logs = running_sums([ptx.fmax_nan(step * rate, RESET) for step in steps])[1:]
        whole, lane = ptx.shuffle(logs[-1], 31), ptx.lane_index()

        def of_token(log: Value, step: Value) -> list[Value]:
            from_start, to_end = ptx.exp2(log), ptx.exp2(whole - log)
            backwards = -log, to_end, Float32(1) if has_column_steps else from_start
            forwards = log, from_start, step if has_column_steps else to_end * step
            return [*(select(is_reversed, *x) for x in zip(backwards, forwards, strict=True)), step]

        for factor, values in enumerate(zip(*map(of_token, logs, steps), strict=True)):
            ptx.store("shared", self._first(factor) + 4 * len(steps) * lane, values)
        ptx.store("shared", self._first(len(Factor)), [ptx.exp2(whole)], lane == 0)

    def rows(self, factor: Factor, warp: Value, first_token: int = 0) -> PerRow:
        return PerRow.load(self._first(factor, first_token), warp)

    def columns(self, factor: Factor, first_token: int = 0) -> PerColumn:
        return PerColumn.load(self._first(factor, first_token), 64)

    def decay(self) -> Value:
        return ptx.load("shared", self._first(len(Factor)), Float32)[0]
