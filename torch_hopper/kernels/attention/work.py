"""One tile of work."""

from typing import NamedTuple

from ..common import ptx
from ..common.control import Value, select
from ..common.launch import Strided


class Work(NamedTuple):
    blocks: Value = 0
    """How many blocks of columns to visit. At least 1; 0 ends the queue."""
    first_column: Value = 0
    column_step: Value = 0
    rotation: Value = 0
    """The visit starts this many blocks in, and wraps round."""
    row: Value = 0
    """The tile's first row. Like the columns, it counts from the start of the sequence."""
    rows: Value = 1
    columns: Value = 1
    shift: Value = 0
    head: Value = 0
    """The head of the output."""
    kv_head: Value = 0
    batch: Value = 0
    """The index into the tensors, so 0 for packed sequences."""
    sequence: Value = 0
    """The index for options. It is -1 for the rows outside all packed sequences."""
    row_origin: Value = 0
    column_origin: Value = 0

    def column(self, index: Value) -> Value:
        index += self.rotation
        index -= select(index >= self.blocks, self.blocks, 0)
        return self.first_column + index * self.column_step

    def thread_rows(self, warp: Value) -> list[Value]:
        first = self.row + 16 * warp + (ptx.lane_index() >> 2)
        return [first, first + 8]

    def targets(self, output: Strided, warp: Value) -> list[tuple[Value, Value]]:
        """The address of each of the thread's rows in `output`, and whether that row exists."""
        return [
            (output.at(self.batch, self.row_origin + row, self.head), row < self.rows)
            for row in self.thread_rows(warp)
        ]
