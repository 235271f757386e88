"""Rounds a tile, and stores each square of 64 x 64 transposed.

A warp holds 16 rows of a square. It hands 16 columns of them, transposed, to the slots of each warp
of its warpgroup, from which they leave as whole panels.
"""

from collections.abc import Sequence
from itertools import product

from ....specs.base import ITEM_BYTES
from ...common import ptx, tma
from ...common.dsl import Value, instruction, when
from ...common.kernel import Maps
from ...common.shared import Tile
from ..tile import OutputTile
from .shift_diagonal import accumulator_place
from .store import Store

SIDE = 64
_FIRST_BARRIER = 4
"""Those before it are the CTA's, and the ping-pong's."""


class TransposedStore(Store):
    @property
    def _units(self) -> int:
        """Of 16 bits in an element. It is also the number of a warp's panels in a square."""
        return ITEM_BYTES[self.part.dtype] // 2

    def tensor_maps(self) -> Maps:
        m, n, _, _ = self.spec.problem
        return {"out": self._layout.describe(self.part.matrix, m * self._units, n, (16, SIDE))}

    def apply(self, tile: OutputTile) -> None:
        consumer, work, units, width = self.consumer, tile.work, self._units, self.spec.tile_width
        strips, buffers = (
            zip(tile.accumulators, consumer.rows, strict=True),
            consumer.writer.slots // units,
        )
        for index, ((strip, row), first) in enumerate(product(strips, range(0, width, SIDE))):
            values, end, slot = strip.get(), min(first + SIDE, width), index % buffers * units
            square = [tile.element(values, i) for i in range(first // 2, end // 2)]
            if index == 0 or index >= buffers:
                tma.wait_sources_read(buffers - 1 if index else 0)
                self._sync_warpgroup()
            self._transpose(ptx.pack(square, self.part.dtype), slot)
            top, column = work.row + (row & -SIDE), first + 16 * (consumer.warp & 3)
            outer = self._layout.coordinates(work, work.column + column)
            with when(ptx.elected()):
                with when(column < width):
                    for panel in range(units):
                        source = self._slot(consumer.warp, slot + panel).address
                        tma.store_tile(
                            tile.maps["out"], source, [top * units + panel * SIDE, *outer]
                        )
                tma.commit_stores()

    def _slot(self, warp: Value, index: int) -> Tile:
        return Tile(self.consumer.writer.slot(warp, index), 16, SIDE)

    def _sync_warpgroup(self) -> None:
        instruction("bar.sync $0, 128;", _FIRST_BARRIER + (self.consumer.warp >> 2))

    def _transpose(self, words: Sequence[Value], first_slot: int) -> None:
        """Afterwards, TMA may read the slots from that one on."""
        (self._transpose_halves if self._units == 1 else self._transpose_words)(words, first_slot)
        ptx.fence_async_proxy()
        self._sync_warpgroup()

    def _transpose_halves(self, words: Sequence[Value], first_slot: int) -> None:
        warp, lane = self.consumer.warp, ptx.lane_index()
        text = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $3, $2, $4};"
        for receiver in range(len(words) // 4):
            slot = self._slot((warp & -4) + receiver, first_slot)
            address = slot.lane_address(lane & 15, 0, 32 * (warp & 3) + (lane & 16))
            instruction(text, address, *words[4 * receiver : 4 * receiver + 4])

    def _transpose_words(self, words: Sequence[Value], first_slot: int) -> None:
        warp, lane = self.consumer.warp, ptx.lane_index()
        for index, word in enumerate(words):
            row, column = accumulator_place(index)
            slot = self._slot((warp & -4) + column // 16, first_slot).stage(warp >> 1 & 1)
            within = 4 * (16 * (warp & 1) + row + (lane >> 2))
            ptx.store("shared", slot.lane_address(column % 16 + 2 * (lane & 3), 0, within), [word])
