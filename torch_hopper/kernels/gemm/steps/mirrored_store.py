"""Rounds a tile, and stores each square of 64 x 64 both as it is and transposed.

A warp holds 16 rows of a square. It stages them in its first slots, and hands 16 columns of them,
transposed, to the second slots of each warp of its warpgroup. So both copies leave as whole panels.

A square on the diagonal takes its lower half from its transpose, and is stored once. One that lies
below it, in a tile of the diagonal, is left to its mirror image.
"""

from collections.abc import Sequence
from itertools import islice

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ...common import ptx, tma
from ...common.dsl import Int32, Value, instruction, select, when
from ...common.kernel import Maps
from ...common.shared import Tile
from ...common.writers import Panel
from ..layout import Layout
from ..tile import OutputTile, describe_output, panel_width
from .shift_diagonal import accumulator_place
from .step import Step

_SIDE = 64
_FIRST_BARRIER = 4
"""Those before it are the CTA's, and the ping-pong's."""


class MirroredStore(Step[parts.MirroredStore]):
    is_lazy = True

    @property
    def _layout(self) -> Layout:
        splits = self.spec.raster.splits if self.spec.can_split else 1
        return Layout(self.spec, is_operand=False, splits=splits)

    @property
    def _units(self) -> int:
        """Of 16 bits in an element. It is also the number of a warp's panels in a square."""
        return ITEM_BYTES[self.part.dtype] // 2

    def tensor_maps(self) -> Maps:
        return {"out": describe_output(self.spec, self._layout, self.part.matrix)}

    def apply(self, tile: OutputTile) -> None:
        panels, work = tile.panels(tile.maps["out"], self._layout), tile.work
        is_off_diagonal = work.row != work.column
        for row in self.consumer.rows:
            for column in range(0, self.spec.tile_width, _SIDE):
                top, left = work.row + (row & -_SIDE), work.column + column
                square = list(islice(panels, self._units))
                with when(ptx.uniform(Int32(is_off_diagonal | (top <= left))) != 0):
                    self._store_square(square, top, left)

    def _slot(self, warp: Value, index: int) -> Tile:
        return Tile(self.consumer.writer.slot(warp, index), 16, _SIDE)

    def _sync_warpgroup(self) -> None:
        instruction("bar.sync $0, 128;", _FIRST_BARRIER + (self.consumer.warp >> 2))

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
        words = [word for panel in panels for word in panel.words]
        (self._transpose_halves if units == 1 else self._transpose_words)(words)
        ptx.fence_async_proxy()
        self._sync_warpgroup()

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

    def _transpose_halves(self, words: Sequence[Value]) -> None:
        warp, lane = self.consumer.warp, ptx.lane_index()
        text = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $3, $2, $4};"
        for receiver in range(4):
            slot = self._slot((warp & -4) + receiver, 1)
            address = slot.lane_address(lane & 15, 0, 32 * (warp & 3) + (lane & 16))
            instruction(text, address, *words[4 * receiver : 4 * receiver + 4])

    def _transpose_words(self, words: Sequence[Value]) -> None:
        warp, lane = self.consumer.warp, ptx.lane_index()
        for index, word in enumerate(words):
            row, column = accumulator_place(index)
            slot = self._slot((warp & -4) + column // 16, 2).stage(warp >> 1 & 1)
            within = 4 * (16 * (warp & 1) + row + (lane >> 2))
            ptx.store("shared", slot.lane_address(column % 16 + 2 * (lane & 3), 0, within), [word])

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
