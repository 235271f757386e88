"""One tile of work, and one block of its scores.

A CTA keeps a tile of *rows* and streams *columns* past it. Rows are queries and columns keys, or,
for the gradients of K and V, the other way round.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..common import ptx
from ..common.dsl import Value
from ..common.shared import Tile


class Padding:
    """Where a padding mask hides keys of a tile. `IN_FIRST` and `IN_LAST` add to `SOMEWHERE`."""

    NOWHERE = 0
    SOMEWHERE = 1
    """By itself: only in blocks that the tile skips."""
    IN_FIRST, IN_LAST = 2, 4
    """In the leftmost, or the rightmost, of the blocks that it visits."""
    ANYWHERE = 8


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
    """Row 0 stands at this column."""
    head: Value = 0
    """The head of the output."""
    kv_head: Value = 0
    batch: Value = 0
    """The index into the tensors, so 0 for packed sequences."""
    sequence: Value = 0
    """The index for options. It is -1 for the rows outside all packed sequences."""
    row_origin: Value = 0
    column_origin: Value = 0
    split: Value = 0
    """Which part of the columns, where several tiles divide them."""
    padding: Value = Padding.ANYWHERE
    """Only a kernel with a padding mask passes it on."""

    def thread_rows(self, warp: Value) -> list[Value]:
        first = self.row + 16 * warp + (ptx.lane_index() >> 2)
        return [first, first + 8]


@dataclass(frozen=True)
class Block:
    """One warp's part of a block of scores."""

    work: Work
    warp: Value
    start: Value
    width: int
    query_head: Value
    transposed: bool = False
    """Rows are keys and columns queries."""
    streamed: Tile | None = None
    """What `ScoreStream` has brought for the whole CTA."""

    @property
    def thread_rows(self) -> list[Value]:
        return self.work.thread_rows(self.warp)

    @property
    def thread_column(self) -> Value:
        return self.start + 2 * (ptx.lane_index() & 3)
