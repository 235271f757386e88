"""Where the rows and the statistics of attention's tensors lie, dense or packed."""

from typing import NamedTuple

from ...specs.attention.kernels import Heads
from ...specs.attention.parts import Problem
from ..common import ptx, tma
from ..common.dsl import Int64, TensorMap, Value, select
from ..common.segments import FAR, WRAP, Extent


def row_address(tensor: Heads, batch: Value, row: Value, head: Value) -> Value:
    steps = (batch, tensor.batch_stride), (row, tensor.row_stride), (head, tensor.head_stride)
    return ptx.advanced(tensor.address, *steps)


def query_index(problem: Problem, batch: Value, head: Value, query: Value) -> Value:
    """Into a contiguous [batch, heads, queries] tensor."""
    return ptx.advanced(Int64(query), (batch * problem.heads + head, problem.queries))


def extents(problem: Problem) -> tuple[Extent, Extent]:
    """Of the queries and of the keys."""
    return (
        Extent(problem.queries, problem.query_bounds, problem.sequences),
        Extent(problem.keys, problem.key_bounds, problem.sequences),
    )


def sequence_map(
    tensor: Heads, problem: Problem, length: Value, heads: Value, box: tuple[int, int]
) -> TensorMap:
    packed = problem.query_bounds != 0
    sizes = select(packed, FAR, length), heads, select(packed, length + 1, problem.batches)
    strides = [
        tensor.row_stride,
        tensor.head_stride,
        select(packed, tensor.row_stride, tensor.batch_stride),
        select(packed, WRAP - Int64(tensor.row_stride), 0),
    ]
    return tma.tile_map(tensor.address, [tensor.width, *sizes, FAR + 1], strides, *box)


class Place(NamedTuple):
    """Of a box of rows."""

    batch: Value
    head: Value
    position: Value
    """Within its sequence."""
    origin: Value
    length: Value

    def coordinates(self, packed: Value) -> list[Value]:
        """In a `sequence_map`: all but the innermost."""
        return [
            self.position + select(packed, FAR - self.length, 0),
            self.head,
            select(packed, self.origin + self.length, self.batch),
            select(packed, FAR, 0),
        ]
