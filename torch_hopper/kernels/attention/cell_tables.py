"""Where the lists and the bits of a mask's cells lie. `Cells` says what they hold."""

from ...specs.attention.parts import CELL, CELL_BYTES, LIST_HEADER, Cells, Problem
from ..common import ptx
from ..common.dsl import Int32, Int64, Value, minimum

CELL_SHIFT = CELL.bit_length() - 1


class CellTables:
    """A *line* is a row of cells, counted through all masks."""

    def __init__(self, cells: Cells, problem: Problem, transposed: bool) -> None:
        self.cells, self._tables = cells, cells.by_key if transposed else cells.by_query
        lengths = (problem.queries, problem.keys)[:: -1 if transposed else 1]
        self.rows, self.columns = ((length + (CELL - 1)) >> CELL_SHIFT for length in lengths)

    @property
    def lines(self) -> Value:
        return self.cells.batches * self.cells.heads * self.rows

    def first_line(self, batch: Value, head: Value) -> Value:
        batches, heads = self.cells.batches, self.cells.heads
        return (minimum(batch, batches - 1) * heads + minimum(head, heads - 1)) * self.rows

    def header(self, line: Value) -> Value:
        return self.entry(line, -LIST_HEADER)

    def entry(self, line: Value, index: Value) -> Value:
        """All lists together hold under 2**31 words."""
        word = line * (self.columns + LIST_HEADER) + (index + LIST_HEADER)
        return ptx.compute("mad.wide.u32", Int64, Int32(word), 4, self._tables.lists)

    def bits(self, line: Value, column: Value, row: Value, quarter: Value) -> Value:
        """Of the words of a row in the upper half of its 16, and of the row 8 below it."""
        thread = (row & (CELL - 16)) * 2 + (row & 7) * 4 + quarter
        cell, in_first_cell = line * self.columns + column, self._tables.bits + Int64(8 * thread)
        return ptx.compute("mad.wide.u32", Int64, cell, CELL_BYTES, in_first_cell)
