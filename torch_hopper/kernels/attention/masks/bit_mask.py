"""Which scores are visible: those whose bit is set. `mask_bits.py` has written them."""

from collections.abc import Callable, Sequence

from ....specs.attention import parts
from ....specs.attention.parts import CELL, FULL, PARTIAL, Problem
from ...common import ptx
from ...common.dsl import Int32, Value, select
from ..cell_tables import CELL_SHIFT, CellTables
from ..work import Block, Work
from .mask import Mask, hide_by_bits


class BitMask(Mask):
    def __init__(self, part: parts.BitMask, problem: Problem, transposed: bool) -> None:
        self.tables = CellTables(part.cells, problem, transposed)

    def block_range(self, work: Work, tile_rows: int, block: int) -> tuple[Value, Value]:
        return Int32(0), ptx.ceil_div(work.columns, block)

    def open(self, block: Block, is_edge: Callable[[], Value]) -> None:
        # A tile that sees nothing visits a block past the end.
        exists, line = block.start < block.work.columns, block.work.column_step
        self._load(block, line, 16 * block.warp, is_edge() & exists, select(exists, -1, Int32(0)))

    def look_up(self, block: Block) -> None:
        work, tables = block.work, self.tables
        line = tables.first_line(work.batch, work.head) + (work.row >> CELL_SHIFT)
        cell, exists = line * tables.columns + (block.start >> CELL_SHIFT), work.row < work.rows
        state = ptx.load("global", ptx.advanced(tables.cells.states, (cell, 4)), Int32, 1, exists)[
            0
        ]
        self._load(block, line, work.row, state >= PARTIAL, select(state == FULL, -1, Int32(0)))

    def _load(self, block: Block, line: Value, row: Value, has_bits: Value, others: Value) -> None:
        lane = ptx.lane_index()
        address = self.tables.bits(line, block.start >> CELL_SHIFT, row + (lane >> 2), lane & 3)
        self._words = ptx.load_over("global", address, [others, others], has_bits)

    def hide(self, values: Sequence[Value], block: Block, hidden: float) -> list[Value]:
        skipped = (block.start & (CELL - block.width)) >> 2
        return hide_by_bits(values, [[word >> skipped] for word in self._words], hidden)
