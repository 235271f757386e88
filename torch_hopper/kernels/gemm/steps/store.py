"""Rounds a tile, and stores it through the warp's slots.

All SMs finish their tiles together, so stores take much longer then than they do on average. So a
tile's last panels wait in registers for their slots, while the next tile's main loop starts.
"""

from itertools import islice

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ...common.dsl import Boolean, Int32, Var, when
from ...common.kernel import Maps
from ...common.wgmma import Registers
from ...common.writers import Panel
from ..layout import Layout
from ..tile import Consumer, OutputTile, describe_output, panel_width
from ..work import Work
from .step import Step


class Store(Step[parts.Store]):
    is_lazy = True

    @property
    def _layout(self) -> Layout:
        splits = self.spec.raster.splits if self.spec.can_split else 1
        return Layout(self.spec, is_operand=False, splits=splits)

    def tensor_maps(self) -> Maps:
        return {"out": describe_output(self.spec, self._layout, self.part.matrix)}

    def start(self, consumer: Consumer) -> None:
        super().start(consumer)
        panels = len(consumer.rows) * self.spec.tile_width // panel_width(self.spec)
        count = min(max(panels - consumer.writer.slots, 0), 2) * consumer.can_hold_back
        rank = 1 + len(self._layout.coordinates(Work(), 0))
        words = panel_width(self.spec) * ITEM_BYTES[self.part.dtype] // 8
        self._held = [(Registers(rank, Int32(0)), Registers(words, Int32(0))) for _ in range(count)]
        self._is_due = Var(Boolean(False))
        if count:
            consumer.deferred.append(self._store_held)

    def apply(self, tile: OutputTile) -> None:
        panels, count = (
            tile.panels(tile.maps["out"], self._layout),
            tile.panel_count - len(self._held),
        )
        self.consumer.writer.write_panels(self.consumer.warp, count, islice(panels, count))
        for (coordinates, words), panel in zip(self._held, panels, strict=True):
            coordinates.set(panel.coordinates)
            words.set(panel.words)
        self._is_due.set(True)

    def _store_held(self) -> None:
        descriptor, is_32_bit = self.cta.maps["out"], ITEM_BYTES[self.part.dtype] == 4
        with when(self._is_due.get()):
            panels = (
                Panel(descriptor, at.get(), words.get(), is_32_bit) for at, words in self._held
            )
            self.consumer.writer.write_panels(self.consumer.warp, len(self._held), panels)
