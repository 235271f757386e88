"""The step sizes of a head, and the decays that follow from them."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from ....specs.base import FLOATS, HALVES
from ....specs.mixers.mamba2 import Floats, Problem
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, select
from ...common.register_tiles import PerColumn, PerRow, elementwise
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


def _log_decays(steps: Sequence[Value], rate: Value) -> list[Value]:
    return running_sums([ptx.fmax_nan(step * rate, RESET) for step in steps])[1:]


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
    ACROSS = READ
    """Likewise: the decay between a token and the chunk's middle, times a column's step. That of a
    pair from two blocks is the product of a row's and a column's."""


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

    def write(self, steps: Sequence[Value], rate: Value, is_reversed: Value) -> None:
        """By one warp, for a scan."""
        logs = _log_decays(steps, rate)
        whole = ptx.shuffle(logs[-1], 31)

        def of_token(log: Value, step: Value) -> list[Value]:
            from_start, to_end = ptx.exp2(log), ptx.exp2(whole - log)
            backwards, forwards = (-log, to_end, from_start), (log, from_start, to_end * step)
            return [*(select(is_reversed, *x) for x in zip(backwards, forwards, strict=True)), step]

        self._store(map(of_token, logs, steps), [ptx.exp2(whole)])

    def write_for_gradients(self, steps: Sequence[Value], rate: Value, is_reversed: Value) -> None:
        """By one warp, whose halves have a block each."""
        logs, is_first = _log_decays(steps, rate), ptx.lane_index() < 16
        middle, whole = (ptx.shuffle(logs[-1], lane) for lane in (15, 31))

        def of_token(log: Value, step: Value) -> list[Value]:
            column_step = select(is_reversed, 1.0, step)
            across = ptx.exp2(select(is_first, middle - log, log - middle))
            across *= select(is_first, column_step, 1.0)
            return [select(is_reversed, -log, log), across, column_step, step]

        self._store(map(of_token, logs, steps), [ptx.exp2(whole), select(is_reversed, whole, 0.0)])

    def _store(self, tokens: Iterable[list[Value]], scalars: list[Value]) -> None:
        lane = ptx.lane_index()
        for factor, values in enumerate(zip(*tokens, strict=True)):
            ptx.store("shared", self._first(factor) + 4 * len(values) * lane, values)
        ptx.store("shared", self._first(len(Factor)), scalars, lane == 0)

    def read(self, logs: PerRow) -> PerRow:
        """`Factor.READ` from `Factor.LOG`, as the gradients have no room for it."""
        (origin,) = ptx.load("shared", self._first(len(Factor)), Float32, offset=4)
        return elementwise(ptx.exp2, logs + origin)

    def rows(self, factor: Factor, warp: Value, first_token: int = 0) -> PerRow:
        return PerRow.load(self._first(factor, first_token), warp)

    def columns(self, factor: Factor, first_token: int = 0) -> PerColumn:
        return PerColumn.load(self._first(factor, first_token), 64)

    def decay(self) -> Value:
        return ptx.load("shared", self._first(len(Factor)), Float32)[0]
