"""Sums the rows of A while the tensor cores multiply it.

A warp reads its 16 rows of a stage once more. The tiles that share those rows take turns, as each
such read takes shared memory's time from the MMAs.
"""

import operator

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, Var, instruction, when
from ...common.shared import Tile
from ...common.wgmma import Registers
from ..work import Work
from .main_loop import MainLoop

_TRANSPOSED_LOAD = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"


class SummingLoop(MainLoop[parts.SummingLoop]):
    @property
    def _row_tiles(self) -> Value:
        return ptx.ceil_div(self.spec.problem.n, self.spec.tiling.columns)

    def begin(self, work: Work) -> None:
        problem, tile = self.spec.problem, ptx.unsigned_divmod(work.column, self.spec.tile_width)[0]
        self._blocks_to_skip = Var(ptx.uniform(tile))
        self._sums = [Registers(2, Float32(0)) for _ in self.consumer.rows]
        self._part = work.split * self._row_tiles + tile
        # A cluster's second tile may lie past the last column.
        self._row = work.row + Int32(work.column >= problem.n) * problem.m

    def overlap(self, stage: Value) -> None:
        with when(self._blocks_to_skip.get() == 0):
            self._blocks_to_skip.set(self._row_tiles)
            a = self.cta.stages.operands(stage)[0]
            for strip, sums in enumerate(self._sums):
                self._add(a.from_panel(self.consumer.first_strip + strip), sums)
            ptx.finish_shared_accesses()
        self._blocks_to_skip.add(-1)

    def _add(self, panel: Tile, sums: Registers) -> None:
        lane, totals = ptx.lane_index(), sums.get()
        address = panel.lane_address(lane & 15, 0, 32 * (self.consumer.warp & 3) + (lane & 16))
        for k in range(0, panel.rows, 16):
            words = instruction(_TRANSPOSED_LOAD, address + k * panel.pitch, outputs=[Int32] * 4)
            for half in range(2):
                a, b, c, d = ptx.unpack(words[2 * half : 2 * half + 2], self.spec.a.dtype)
                totals[half] += (a + b) + (c + d)
        sums.set(totals)

    def finish(self, accumulators: list[Registers]) -> None:
        super().finish(accumulators)
        m, lane = self.spec.problem.m, ptx.lane_index()
        for first, sums in zip(self.consumer.rows, self._sums, strict=True):
            row = self._row + first + (lane >> 2)
            address = ptx.advanced(self.part.sums, (self._part, 4 * ((m + 7) & -8)), (row, 4))
            for below, term in zip((0, 8), sums.get(), strict=True):
                total = ptx.lanes_reduce(operator.add, term, 4)
                is_stored = (lane & 3 == 0) & (row + below < m)
                ptx.store("global", address, [total], is_stored, 4 * below)
