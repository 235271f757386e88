"""Rounds a tile, and stores it an element at a time, so that its rows may start anywhere.

Each panel passes through the warp's slot, from which neighbouring lanes take neighbouring columns.
"""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Int64, loop, minimum
from ...common.shared import Tile
from ..layout import Layout
from ..tile import OutputTile, panel_width
from .step import Step

_ROWS_AT_ONCE = 8


class UnalignedStore(Step[parts.UnalignedStore]):
    is_lazy = True

    def apply(self, tile: OutputTile) -> None:
        (m, n, _, _), matrix, lane = self.spec.problem, self.part.matrix, ptx.lane_index()
        staged = Tile(self.consumer.writer.slot(self.consumer.warp, 0), 16, panel_width(self.spec))
        for panel in tile.panels(None, Layout(self.spec, is_operand=False)):
            column, top, batch = panel.coordinates
            ptx.sync_warp()
            staged.write_operand(panel.words)
            ptx.sync_warp()
            corner = ptx.advanced(matrix.address, (batch, matrix.batch_stride), (column + lane, 2))
            for first in loop(0, minimum(m - top, 16), _ROWS_AT_ONCE):
                rows, columns = staged.from_row(first), range(0, staged.columns, 32)
                places = [(row, left) for row in range(_ROWS_AT_ONCE) for left in columns]
                elements = [
                    ptx.load_element("shared", rows.lane_address(row, left, 2 * lane), 2)
                    for row, left in places
                ]
                start = ptx.advanced(corner, (top + first, matrix.stride))
                for (row, left), bits in zip(places, elements, strict=True):
                    exists = (row < m - top - first) & (left < n - column - lane)
                    ptx.store_element(start + Int64(matrix.stride) * row, bits, 2, exists, 2 * left)
