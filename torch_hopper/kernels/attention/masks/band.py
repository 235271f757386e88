"""Which scores are visible: a diagonal band, cut off at the ends of the sequence.

Row r stands at column `r + shift`, and sees from `before` columns to its left up to `after` columns
to its right.
"""

from collections.abc import Sequence

from ....specs.attention import parts
from ....specs.attention.parts import Problem
from ...common import ptx
from ...common.dsl import Value, maximum, minimum, select
from ..work import Block, Work
from .mask import Mask, hide_by_bits

BLOCK_ALIGNMENT = 16  # dropout and the fp32 copy of dQ both work on aligned groups of 16


class Band(Mask):
    def __init__(self, part: parts.Band, problem: Problem, transposed: bool) -> None:
        self._top_left = part.top_left
        self.before, self.after = (part.left, part.right)[:: -1 if transposed else 1]

    def position(self, row: Value) -> Value:
        return row

    def aligned(self, work: Work) -> Work:
        shift = select(self._top_left != 0, 0, work.columns - self.position(work.rows))
        return work._replace(shift=shift)

    def span(self, work: Work, row: Value) -> tuple[Value, Value]:
        """The half-open range of columns that `row` sees."""
        position = self.position(row) + work.shift
        stop = minimum(position + self.after + 1, work.columns)
        return maximum(position - self.before, 0), select(row < work.rows, stop, 0)

    def block_range(self, work: Work, tile_rows: int, block: int) -> tuple[Value, Value]:
        start = self.span(work, work.row)[0]
        stop = self.span(work, minimum(work.row + tile_rows, work.rows) - 1)[1]
        first = start & -BLOCK_ALIGNMENT
        return first, select(start < stop, ptx.ceil_div(stop - first, block), 0)

    def unmasked_starts(self, work: Work, warp: Value, block: int) -> tuple[Value, ...]:
        row = work.row + 16 * warp
        first, last_stop = self.span(work, row + 15)
        return first, minimum(self.span(work, row)[1], last_stop) - block

    def hide(self, values: Sequence[Value], block: Block, hidden: float) -> list[Value]:
        return hide_by_bits(values, self.visible_bits(block), hidden)

    def visible_bits(self, block: Block) -> list[list[Value]]:
        """As `hide_by_bits` takes them."""
        first_column = block.thread_column

        def thread_columns_below(column: Value) -> Value:
            distance = column - first_column
            return 2 * (distance >> 3) + minimum(distance & 7, 2)

        # As bit masks, because one instruction then fills seven predicates.
        visible = []
        for row in block.thread_rows:
            low, high = map(thread_columns_below, self.span(block.work, row))
            visible.append(
                [
                    _bits_from(low - word) & ~_bits_from(high - word)
                    for word in range(0, block.width // 4, 32)
                ]
            )
        return visible


def _bits_from(position: Value) -> Value:
    return ptx.shift_left(-1, maximum(position, 0))
