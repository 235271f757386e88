"""What both directions share: which elements a thread holds, and how they rotate.

    CTAs      | first group ......... | second group .. | third group .. |
    a CTA     | head | head | ...      a power of two of lanes each; it steps through its group
    a lane    | vector | vector |      the same columns of both halves, or 16 adjacent ones

No warp waits for another. The lanes of a head meet in shuffles.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...specs.base import ITEM_BYTES
from ...specs.rope.kernels import (
    LANE_ELEMENTS,
    MAX_TOKEN_THREADS,
    THREADS,
    VECTOR,
    Group,
    Rope,
    RopeNormBackward,
    Rows,
)
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Value,
    cta_index,
    either,
    instruction,
    loop,
    select,
    thread_index,
    when,
)
from ..common.kernel import Launch
from ..common.wgmma import Registers

TOKEN_SUMS_BYTES = 2 * 4 * MAX_TOKEN_THREADS // 32


class Head(NamedTuple):
    batch: Value
    position: Value
    index: Value
    exists: Value

    def address(self, rows: Rows) -> Value:
        return ptx.advanced(rows.address, *zip(self[:3], rows[1:], strict=True))


def _selected(condition: Value, first: Any, second: Any) -> Any:
    if not isinstance(first, tuple):
        return select(condition, first, second)
    return type(first)(*(_selected(condition, *pair) for pair in zip(first, second, strict=True)))


def _load_words(places: Sequence[tuple], dtype: str) -> list[Value]:
    """A vector at each address and column, where its guard holds."""
    size, words = ITEM_BYTES[dtype], []
    for address, column, guard in places:
        for offset in range(0, VECTOR * size, 16):
            first = ptx.advanced(address, (column, size))
            words += ptx.load("global", first, Int32, 4, guard, offset)
    return words


def launch_of(spec: Rope | RopeNormBackward, shared_bytes: int, threads_per_sm: int) -> Launch:
    ctas = spec.first.ctas + spec.second.ctas + spec.third.ctas
    if not spec.is_flat:
        return Launch(ctas, THREADS, shared_bytes, ctas_per_sm=threads_per_sm // THREADS)
    resident, threads = threads_per_sm // MAX_TOKEN_THREADS, spec.problem.threads
    return Launch(ctas, threads, TOKEN_SUMS_BYTES, None, resident, MAX_TOKEN_THREADS)


class Lane:
    def __init__(self, spec: Rope | RopeNormBackward) -> None:
        self.spec, problem, cta = spec, spec.problem, cta_index()
        self.weight_column: Value = 0
        """Of its head's first element."""
        second, third = spec.first.ctas, spec.first.ctas + spec.second.ctas
        later = _selected(cta < third, spec.second, spec.third)
        self.group: Group = _selected(cta < second, spec.first, later)
        self.cta = cta - select(cta < second, Int32(0), select(cta < third, second, third))
        self.lanes = ptx.shift_left(1, problem.log_lanes)
        self.slots, self.slot = (
            Int32(THREADS) >> problem.log_lanes,
            thread_index() >> problem.log_lanes,
        )
        first = self._first = (thread_index() & (self.lanes - 1)) * LANE_ELEMENTS
        self._pair, self.columns = (first - problem.start) >> 1, [first, first + VECTOR]
        self._rotates = (self._pair >= 0) & (2 * self._pair < self.group.rotary_dim)
        if not spec.interleaved:
            column = problem.start + self._pair
            halves = column, column + (self.group.rotary_dim >> 1)
            self.columns = [
                select(self._rotates, *p) for p in zip(halves, self.columns, strict=True)
            ]
        self.normalises = self.reads_weights = self.group.weight != 0

    def head_at(self, first: Value) -> Head:
        """This thread's, in the step of its CTA that starts at row `first`."""
        problem = self.spec.problem
        token, head = ptx.unsigned_divmod(first + self.slot, self.group.heads)
        return Head(*ptx.unsigned_divmod(token, problem.positions), head, token < problem.tokens)

    @property
    def rows(self) -> Value:
        return self.spec.problem.tokens * self.group.heads

    def heads(self) -> Iterator[tuple[Head, Head]]:
        """Each with the next. All threads of a CTA make the same steps, so that warps shuffle."""
        step = self.group.ctas * self.slots
        for first in loop(self.cta * self.slots, self.rows, step):
            yield self.head_at(first), self.head_at(first + step)

    def prefetch(self, head: Head) -> None:
        """Its source, into the L2. One address a lane is enough, as whole lines come."""
        step = self._first, ITEM_BYTES[self.spec.dtype]
        address = ptx.advanced(head.address(self.group.source), step)
        with when(head.exists & (self._first < self.spec.problem.width)):
            instruction("prefetch.global.L2 [$0];", address)

    def _places(self, address: Value, guard: Value) -> list[tuple[Value, Value, Value]]:
        return [(address, at, guard & (at < self.spec.problem.width)) for at in self.columns]

    def load(self, head: Head, rows: Rows, is_wanted: Value = True) -> list[Value]:
        """Packed words, with zeros past the head's end."""
        places, dtype = self._places(head.address(rows), head.exists & is_wanted), self.spec.dtype
        return _load_words(places, dtype)

    def store(self, head: Head, values: Sequence[Value]) -> None:
        dtype, places = self.spec.dtype, self._places(head.address(self.group.out), head.exists)
        for first, (address, column, guard) in zip((0, VECTOR), places, strict=True):
            words = ptx.pack(values[first : first + VECTOR], dtype)
            target = ptx.advanced(address, (column, ITEM_BYTES[dtype]))
            for index in range(0, len(words), 4):
                ptx.store("global", target, words[index : index + 4], guard, 4 * index)

    def _load_either_dtype(self, is_float32: Value, places: Sequence[tuple]) -> list[Value]:
        values = Registers(len(places) * VECTOR, Float32(0))

        def load(dtype: str) -> None:
            values.set(ptx.unpack(_load_words(places, dtype), dtype))

        either(is_float32 != 0, lambda: load("float32"), lambda: load(self.spec.dtype))
        return values.get()

    def weights(self) -> list[Value]:
        problem, places = self.spec.problem, self._places(self.group.weight, self.reads_weights)
        places = [(address, self.weight_column + at, guard) for address, at, guard in places]
        loaded = self._load_either_dtype(problem.has_float32_weights, places)
        return [weight + problem.weight_offset for weight in loaded]

    def angles(self, head: Head) -> list[Value]:
        """The cosines, and then the sines."""
        spec, guard = self.spec, head.exists & self._rotates
        entries = [self._pair]
        if spec.has_full_tables:
            entries = [column - spec.problem.start for column in self.columns]
        places = [(head.address(t), at, guard) for t in (spec.cos, spec.sin) for at in entries]
        return self._load_either_dtype(spec.problem.has_float32_angles, places)

    def rotated(
        self, angles: list[Value], values: Sequence[Value], direction: Value
    ) -> list[Value]:
        spec, out = self.spec, list(values)
        for pair in range(VECTOR):
            i, j = (2 * pair, 2 * pair + 1) if spec.interleaved else (pair, pair + VECTOR)
            own = (i, j) if spec.has_full_tables else (pair, pair)
            cosines, sines = ([angles[at + k] for k in own] for at in (0, len(angles) // 2))
            if spec.has_full_tables:  # the backward's matrix is the transpose
                sines = [select(direction > 0, *two) for two in (sines, sines[::-1])]
            terms = -(values[j] * (sines[0] * direction)), values[i] * (sines[1] * direction)
            for k, cos, term in zip((i, j), cosines, terms, strict=True):
                out[k] = select(self._rotates, ptx.fma(values[k], cos, term), values[k])
        return out

    def mean_of_products(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        """Over the whole head."""
        total = ptx.tree_reduce(operator.add, [a * b for a, b in zip(left, right, strict=True)])
        for distance in ptx.lane_distances(1, 32):
            other = ptx.shuffle(total, distance, "bfly")
            total = total + select(self.lanes > distance, other, 0.0)
        return total * self.spec.problem.inverse_width

    def norm_factor(self, values: Sequence[Value]) -> Value:
        mean_square = self.mean_of_products(values, values) + self.spec.problem.eps
        return ptx.compute("rsqrt.approx.f32", Float32, mean_square)
