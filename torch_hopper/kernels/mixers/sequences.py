"""Where a sequence's rows lie, dense or packed, for threads and for TMA."""

from typing import NamedTuple

from ...specs.mixers.tensors import Rows, Sequences
from ..common import ptx, tma
from ..common.dsl import Int32, Int64, TensorMap, Value, Var, maximum, repeat_while, select
from ..common.segments import FAR, WRAP, Extent


def extent_of(sequences: Sequences) -> Extent:
    return Extent(sequences.length, sequences.bounds, sequences.count)


def sequence_map(
    tensor: Rows, sequences: Sequences, heads: Value, rows: int, columns: int
) -> TensorMap:
    """On the host, for 16-bit tiles. TMA clips them at their own sequence's end."""
    packed, length = sequences.bounds != 0, sequences.length
    sizes = select(packed, FAR, length), heads, select(packed, length + 1, sequences.count)
    strides = [
        tensor.row_stride,
        tensor.head_stride,
        select(packed, tensor.row_stride, tensor.batch_stride),
        select(packed, WRAP - Int64(tensor.row_stride), 0),
    ]
    return tma.tile_map(tensor.address, [tensor.width, *sizes, FAR + 1], strides, rows, columns)


class Span(NamedTuple):
    """The rows of one sequence. They lie inside the tensors whatever the boundaries hold."""

    index: Value
    origin: Value
    length: Value
    is_packed: Value

    @classmethod
    def of(cls, sequences: Sequences, index: Value) -> "Span":
        extent = extent_of(sequences)
        return cls(index, *extent.sequence(index), extent.packed)

    def address(self, tensor: Rows, position: Value, head: Value) -> Value:
        return ptx.advanced(
            tensor.address,
            (self.index, tensor.batch_stride),
            (self.origin + position, tensor.row_stride),
            (head, tensor.head_stride),
        )

    def coordinates(self, position: Value, head: Value) -> list[Value]:
        """In a `sequence_map`: all but the innermost."""
        return [
            position + select(self.is_packed, FAR - self.length, 0),
            head,
            select(self.is_packed, self.origin + self.length, self.index),
            select(self.is_packed, FAR, 0),
        ]


class Slots(NamedTuple):
    """Numbers the pieces of `rows` rows into which sequences fall, with no prefix sum.

    Those of packed sequence i start at `origin // rows + i`, so a few slots stay unused.
    """

    sequences: Sequences
    rows: Value
    are_boundaries: Value = False
    """Then a sequence's first piece has no slot, and so neither has a short sequence."""

    def _packed_first(self, index: Value, origin: Value) -> Value:
        return ptx.unsigned_divmod(origin, self.rows)[0] + index * (1 - self.are_boundaries)

    def first(self, span: Span) -> Value:
        dense = span.index * ptx.ceil_div(self.sequences.length, self.rows)
        return select(span.is_packed, self._packed_first(span.index, span.origin), dense)

    def locate(self, slot: Value) -> tuple[Span, Value]:
        """By a whole warp: the sequence, and the piece of it, which need not exist."""
        extent, count = extent_of(self.sequences), self.sequences.count
        dense = ptx.unsigned_divmod(slot, ptx.ceil_div(self.sequences.length, self.rows))[0]
        index, left = Var(select(extent.packed, 0, dense)), Var(select(extent.packed, count, 1))
        with repeat_while(lambda: left.get() > 1):
            left.set(ptx.ceil_div(left.get(), 32))
            tried = index.get() + ptx.lane_index() * left.get()
            first = self._packed_first(tried, extent.origin(tried + 1)) + Int32(self.are_boundaries)
            passed = ptx.population_count(ptx.ballot((tried < count) & (first <= slot)))
            index.add(maximum(passed - 1, 0) * left.get())
        span = Span.of(self.sequences, index.get())
        span = Span._make([*map(ptx.uniform, span[:3]), span.is_packed])
        return span, slot - self.first(span)
