"""Rounds a tile, and stores each square of 64 x 64 both as it is and transposed.

A warp stages its 16 rows of a square in its first slots, and gets the transpose's in the rest.

A square on the diagonal takes its lower half from its transpose, and is stored once. One that lies
below it, in a tile of the diagonal, is left to its mirror image.
"""

from collections.abc import Sequence
from itertools import islice

from ...common import ptx, tma
from ...common.dsl import Int32, Value, select, when
from ...common.kernel import Maps
from ...common.shared import Tile
from ...common.writers import Panel
from ..tile import OutputTile, panel_width
from .shift_diagonal import accumulator_place
from .store import Store
from .transposed_store import SIDE, TransposedStore


class MirroredStore(TransposedStore):
    def tensor_maps(self) -> Maps:
        return Store.tensor_maps(self)

    def apply(self, tile: OutputTile) -> None:
        panels, work = tile.panels(tile.maps["out"], self._layout), tile.work
        is_off_diagonal = work.row != work.column
        for row in self.consumer.rows:
            for column in range(0, self.spec.tile_width, SIDE):
                top, left = work.row + (row & -SIDE), work.column + column
                square = list(islice(panels, self._units))
                with when(ptx.uniform(Int32(is_off_diagonal | (top <= left))) != 0):
                    self._store_square(square, top, left)

    def _store_square(self, panels: list[Panel], top: Value, left: Value) -> None:
        warp, units, width = self.consumer.warp, self._units, panel_width(self.spec)
        upright, mirrored = ([self._slot(warp, n + i) for i in range(units)] for n in (0, units))
        write, read = (
            (Tile.write_operand, Tile.read_operand),
            (Tile.write_words, Tile.read_words),
        )[units - 1]
        tma.wait_sources_read()
        self._sync_warpgroup()
        for slot, panel in zip(upright, panels, strict=True):
            write(slot, panel.words)
        self._transpose([word for panel in panels for word in panel.words], first_slot=units)

        with when(ptx.uniform(top - left) == 0):
            for index, panel in enumerate(panels):
                write(
                    upright[index], self._merged(panel.words, read(mirrored[index]), index * width)
                )
            ptx.finish_shared_accesses()
        with when(ptx.elected()):
            for index, (descriptor, coordinates, *_) in enumerate(panels):
                tma.store_tile(descriptor, upright[index].address, coordinates)
                with when(top != left):
                    place = (top + index * width) * units, left + 16 * (warp & 3), coordinates[2]
                    tma.store_tile(descriptor, mirrored[index].address, place)
            tma.commit_stores()

    def _merged(self, upper: Sequence[Value], lower: Sequence[Value], first: int) -> list[Value]:
        """The words of a panel that starts at column `first` of a square on the diagonal."""
        lane = ptx.lane_index()
        depth = 16 * (self.consumer.warp & 3) + (lane >> 2) - 2 * (lane & 3) - first

        def is_upper(element: int) -> Value:
            row, column = accumulator_place(element)
            return depth <= column - row

        def upper_bits(word: int) -> Value:
            if self._units == 2:
                return select(is_upper(word), Int32(-1), 0)
            return select(is_upper(2 * word), -1, select(is_upper(2 * word + 1), Int32(-65536), 0))

        pairs = enumerate(zip(upper, lower, strict=True))
        return [below ^ (above ^ below) & upper_bits(word) for word, (above, below) in pairs]
