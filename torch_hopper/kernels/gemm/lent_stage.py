"""Stores a tile that is too large for the slots, where no registers can hold the rest.

Half of a warp's panels leave through its own rows of A in the tile's last stage, which only its
warpgroup reads. The last ones wait in the slots, so that the next tile's loads come before them.
"""

from collections.abc import Iterator
from itertools import islice

from ..common import ptx, tma
from ..common.dsl import Int32, Value, Var, instruction, when
from ..common.pipeline import Barrier
from ..common.wgmma import Registers
from ..common.writers import Panel, send_panels, stage_panels
from .part import Cta
from .tile import Consumer


class LentStage:
    def __init__(self, cta: Cta, consumer: Consumer, rank: int) -> None:
        """`rank` is that of the output's descriptor."""
        self._cta, self._consumer, self._barrier = cta, consumer, Var(Int32(0))
        self._waiting = [
            (consumer.writer.slot(consumer.warp, index), Registers(rank, Int32(0)))
            for index in range(consumer.writer.slots)
        ]
        consumer.has_lent_stage = True
        consumer.deferred += self._give_back, self._send_rest

    def write_panels(self, panels: Iterator[Panel]) -> None:
        consumer, released = self._consumer, self._consumer.released
        early = len(consumer.rows) - len(self._waiting)
        consumer.writer.write_panels(consumer.warp, early, islice(panels, early))
        a, _ = self._cta.stages.operands(released.stage)
        addresses = [a.from_row(row).address for row in consumer.rows]
        first = list(zip(addresses, islice(panels, len(addresses)), strict=True))
        instruction("bar.sync $0, 128;", 1 + (consumer.warp >> 2))  # the whole MMA has ended
        stage_panels(first)
        send_panels(first)
        self._barrier.set(released.empty.address)
        released.advance()
        rest = list(zip(self._waiting, panels, strict=True))
        tma.wait_sources_read(1)
        ptx.sync_warp()
        stage_panels([(slot, panel) for (slot, _), panel in rest])
        for (_, coordinates), panel in rest:
            coordinates.set(panel.coordinates)

    @property
    def _is_due(self) -> Value:
        """From the first tile's end on."""
        return self._barrier.get() != 0

    def _give_back(self) -> None:
        with when(self._is_due):
            tma.wait_sources_read()
            ptx.sync_warp()
            Barrier(self._barrier.get()).arrive_in_cluster(self._cta.stages.cluster_ctas)

    def _send_rest(self) -> None:
        descriptor = self._cta.maps["out"]
        with when(self._is_due):
            send_panels([(slot, Panel(descriptor, at.get(), ())) for slot, at in self._waiting])
