"""Which scores are visible: a diagonal band, cut off at the ends of the sequence.

A block keeps a tile of *rows* and streams *columns* past it. Rows are queries and columns keys,
or, for the gradients of K and V, the other way round. Either way, row r stands at column
`r + shift` and sees from `before` columns to its left up to `after` columns to its right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32

from ..common import ptx
from ..common.control import Value, select
from ..common.wgmma import row_of
from .work import Work

BLOCK_ALIGNMENT = 16  # dropout and the fp32 copy of dQ both work on aligned groups of 16


class Band(NamedTuple):
    before: Int32
    after: Int32

    def position(self, work: Work, row: Value) -> Value:
        return row + work.shift

    def span(self, work: Work, row: Value) -> tuple[Value, Value]:
        """The half-open range of columns that `row` sees."""
        position = self.position(work, row)
        stop = ptx.minimum(position + self.after + 1, work.columns)
        return ptx.maximum(position - self.before, 0), select(row < work.rows, stop, 0)

    def block_range(self, work: Work, tile_rows: int, block: int) -> tuple[Value, Value]:
        """The first column and the number of the blocks that hold all that a tile sees."""
        start = self.span(work, work.row)[0]
        stop = self.span(work, ptx.minimum(work.row + tile_rows, work.rows) - 1)[1]
        first = start & -BLOCK_ALIGNMENT
        return first, select(start < stop, ptx.ceil_div(stop - first, block), 0)

    def unmasked_starts(self, work: Work, warp: Value, block: int) -> tuple[Value, Value]:
        """The first and last start of a block of which this warp sees everything."""
        row = work.row + 16 * warp
        first, last_stop = self.span(work, row + 15)
        return first, ptx.minimum(self.span(work, row)[1], last_stop) - block

    def hide(
        self, values: Sequence[Value], work: Work, warp: Value, start: Value, hidden: float
    ) -> list[Value]:
        """Replace by `hidden` those of a block's scores that lie outside the band."""
        first_column = start + 2 * (ptx.lane_index() & 3)

        def own_columns_below(column: Value) -> Value:
            distance = column - first_column
            return 2 * (distance >> 3) + ptx.minimum(distance & 7, 2)

        # As bit masks, because one instruction then fills seven predicates.
        visible = []
        for row in work.thread_rows(warp):
            low, high = map(own_columns_below, self.span(work, row))
            visible.append(
                [
                    _bits_from(low - word) & ~_bits_from(high - word)
                    for word in range(0, len(values) // 2, 32)
                ]
            )
        masked = list(values)
        for index in sorted(range(len(values)), key=row_of):
            word, bit = divmod(2 * (index >> 2) + (index & 1), 32)
            is_visible = (visible[row_of(index)][word] & (Int32(1) << bit)) != 0
            masked[index] = select(is_visible, values[index], hidden)
        return masked


def _bits_from(position: Value) -> Value:
    return ptx.shift_left(-1, ptx.maximum(position, 0))
