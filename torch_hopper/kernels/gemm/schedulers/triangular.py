"""The upper triangle of square outputs, in square tiles.

They are walked in bands of columns: first the rectangle above the diagonal, row by row, and then
the band's own triangle, column by column.

The CTAs of a pair share B, so they need tiles of one column. But every second column has an odd
number. Of two such columns, the later gives a tile to the earlier, which computes its mirror image.
So no pair is half idle. Here is the index of each tile:

    0 1 . 3
    . 1 2 3
    0 . 2 4
    . . . 4
"""

from ...common import cluster, ptx
from ...common.dsl import Int32, Value, maximum, minimum, select
from ..work import Work
from .batched import Batched

_BAND = 8
"""In tiles. One wave of tiles is then about as high as it is wide."""
_MOST_COLUMNS = 2**15


def _tiles_before(column: Value) -> Value:
    return column * (column + 1) >> 1


def _column_of(tile: Value, columns: int) -> Value:
    """The inverse of `_tiles_before`, by bisection. `columns` is a power of 2."""
    column = Int32(0)
    for bit in reversed(range(columns.bit_length() - 1)):
        column = select(_tiles_before(column + 2**bit) <= tile, column + 2**bit, column)
    return column


class Triangular(Batched):
    def _columns(self) -> Value:
        return ptx.ceil_div(self.spec.problem.n, self.spec.tiling.columns)

    def grid(self, m: Value, n: Value) -> tuple[Value, Value]:
        return ptx.ceil_div(_tiles_before(self._columns()), self.spec.raster.cluster_rows), 1

    def place(self, index: Value, grid: tuple[Value, Value], k: Value) -> Work:
        side, ctas = self.spec.tiling.columns, self.spec.raster.cluster_rows
        row, column = self._tile(index * ctas + cluster.rank(), ctas - 1)
        blocks = maximum(ptx.ceil_div(k, self.spec.block_k), 1)
        return Work(blocks=blocks, row=row * side, column=column * side)

    def _tile(self, index: Value, paired: Value) -> tuple[Value, Value]:
        """Its row and column. With `paired` of 1, an odd tile shares the column of the last."""
        first = _column_of(index, _MOST_COLUMNS) & -_BAND
        width = minimum(self._columns() - first, _BAND)
        within, even = index - _tiles_before(first), -1 - paired
        step, lane = ptx.unsigned_divmod(within >> paired, width)

        rest = within - first * width
        column = _column_of(rest & even, _BAND)
        row = rest - (_tiles_before(column) + paired & even)
        takes = ((column & 3) == 0) & (row > column)
        gives = ((column & 3) == 2) & (row >= column - 2)
        row += select(takes | gives, paired, 0)
        return (
            select(rest < 0, (step << paired) + (within & paired), first + row),
            first + select(rest < 0, lane, column),
        )
