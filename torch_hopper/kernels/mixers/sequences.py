"""Where a sequence's rows lie, dense or packed, for threads and for TMA."""

from typing import NamedTuple

from ...specs.mixers.tensors import Rows, Sequences
from ..common import ptx, tma
from ..common.dsl import Int64, TensorMap, Value, select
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
