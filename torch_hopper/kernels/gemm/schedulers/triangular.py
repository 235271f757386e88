"""The upper triangle of square outputs, in square cells of one tile, or of two above each other.

Cells are walked in bands of columns: first the rectangle above the diagonal, row by row, and then
the band's own triangle, column by column.

The CTAs of a pair share B, so they need tiles of one column. Where a cell is one tile, every second
column has an odd number. Of two such columns, the later gives a tile to the earlier, which computes
its mirror image. So no pair is half idle. Here is the ticket of each tile:

    0 1 . 3
    . 1 2 3
    0 . 2 4
    . . . 4
"""

from ....specs import gemm_parts
from ...common import cluster, ptx
from ...common.dsl import Int32, Value, maximum, minimum, select
from ..work import Work
from .batched import Batched

_BAND = 8
"""In cells. One wave of tiles is then about as high as it is wide."""
_MOST_CELLS = 2**15


def _cells_before(column: Value) -> Value:
    return column * (column + 1) >> 1


def _column_of(cell: Value, columns: int) -> Value:
    """The inverse of `_cells_before`, by bisection. `columns` is a power of 2."""
    column = Int32(0)
    for bit in reversed(range(columns.bit_length() - 1)):
        column = select(_cells_before(column + 2**bit) <= cell, column + 2**bit, column)
    return column


class Triangular(Batched):
    part: gemm_parts.Triangular

    @property
    def _cell_tiles(self) -> int:
        return self.spec.tiling.columns // self.spec.tiling.rows

    def grid(self, m: Value, n: Value) -> tuple[Value, Value]:
        cells = _cells_before(ptx.ceil_div(n, self.spec.tiling.columns))
        return ptx.ceil_div(cells * self._cell_tiles, self.spec.raster.cluster_rows), 1

    def place(self, index: Value, grid: tuple[Value, Value], k: Value) -> Work:
        tiling, ctas = self.spec.tiling, self.spec.raster.cluster_rows
        cell, tile = ptx.unsigned_divmod(index * ctas + cluster.rank(), self._cell_tiles)
        row, column = self._cell(cell, ctas - 1 if self._cell_tiles == 1 else Int32(0))
        return Work(
            blocks=maximum(ptx.ceil_div(k, self.spec.block_k), 1),
            row=row * tiling.columns + tile * tiling.rows,
            column=column * tiling.columns,
        )

    def _cell(self, index: Value, paired: Value) -> tuple[Value, Value]:
        """Its row and column. With `paired` of 1, each odd cell lies in the column of the last."""
        first = _column_of(index, _MOST_CELLS) & -_BAND
        width = minimum(ptx.ceil_div(self.spec.problem.n, self.spec.tiling.columns) - first, _BAND)
        within, even = index - _cells_before(first), -1 - paired
        step, lane = ptx.unsigned_divmod(within >> paired, width)

        rest = within - first * width
        column = _column_of(rest & even, _BAND)
        row = rest - (_cells_before(column) + paired & even)
        takes = ((column & 3) == 0) & (row > column)
        gives = ((column & 3) == 2) & (row >= column - 2)
        row += select(takes | gives, paired, 0)
        return (
            select(rest < 0, (step << paired) + (within & paired), first + row),
            first + select(rest < 0, lane, column),
        )
