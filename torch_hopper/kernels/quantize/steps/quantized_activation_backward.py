"""Differentiates a gated activation, and quantises the gradient of both halves.

Four stages each bring a panel of 256 rows, and the results replace them. The gate's come first, so
the next tile's operands can follow them in while the other half is quantised.
"""

from functools import partial

from ....specs.quantize import gemms
from ....specs.quantize.kernels import TILE
from ...common import ptx, tma
from ...common.dsl import Value, instruction, loop, when
from ...common.kernel import Maps
from ...common.pipeline import PipelineState
from ...common.shared import Tile
from ...gemm.activations import differentiate
from ...gemm.part import Cta
from ...gemm.tile import OutputTile
from ...gemm.work import Work
from .. import staged
from ..staged import Place
from .quantizing_output import QuantizingOutput

_PANEL = 64


class QuantizedActivationBackward(QuantizingOutput[gemms.QuantizedActivationBackward]):
    stage_count = 4

    def tensor_maps(self) -> Maps:
        (m, n, _, _), box = self.spec.problem, (self.spec.tiling.rows, _PANEL)
        return {"preact": self.layout.describe(self.part.matrix, n, m, box)}

    def join(self, cta: Cta) -> None:
        super().join(cta)
        cta.prefetches += [partial(self._prefetch, index) for index in range(self.stage_count)]

    def _box(self, index: int, work: Work) -> list[Value]:
        half, panel = divmod(index, 2)
        return [work.column + _PANEL * panel, *self.layout.coordinates(work, work.row, half)]

    def _prefetch(self, index: int, work: Work) -> None:
        tma.prefetch_box(self.cta.maps["preact"], self._box(index, work))

    def load(self, state: PipelineState, work: Work) -> None:
        for index in range(self.stage_count):
            panel = Tile(self.memory_of(state.wait_empty()), self.spec.tiling.rows, _PANEL)
            with when(ptx.elected()):
                state.full.arrive_expecting(panel.size)
                descriptor, (column, *outer) = self.cta.maps["preact"], self._box(index, work)
                tma.load_tile(descriptor, panel, outer, state.full, column, policy=tma.EVICT_FIRST)
            state.advance()

    def apply(self, tile: OutputTile) -> None:
        self._clear_missing_rows(tile.work, self._differentiate(tile))
        instruction("bar.sync $0, 128;", 1 + (self.consumer.warp >> 2))
        for half in loop(0, 2):
            self._quantize(tile.work, half)

    def _differentiate(self, tile: OutputTile) -> list[Value]:
        """Gives the stages. A warp reads and writes only its own rows."""
        stages = [self.next_stage(), self.next_stage()]
        for panel in (0, 1):
            stages.append(self.next_stage())
            for strip, row in zip(tile.accumulators, self.consumer.rows, strict=True):
                halves = [Tile(x + row * staged.PITCH, 16, _PANEL) for x in stages[panel::2]]
                inputs = (ptx.unpack(half.read_operand(), self.part.dtype) for half in halves)
                elements = zip(strip.get()[32 * panel : 32 * panel + 32], *inputs, strict=True)
                results = [differentiate(self.part.name, *element)[:2] for element in elements]
                for stage, values in zip(stages[panel::2], zip(*results, strict=True), strict=True):
                    staged.write_rows(stage, row, ptx.pack(values, staged.STAGED))
        return stages

    def _clear_missing_rows(self, work: Work, stages: list[Value]) -> None:
        """Those past the end may hold anything, and would count in the columns' scales."""
        lane, present = ptx.lane_index(), self.spec.problem.m - work.row
        with when(present < self.spec.tiling.rows):
            ptx.sync_warp()
            row = self.consumer.rows[0] + 4 * (lane & 16) + (lane & 15)
            for offset in loop(0, staged.PITCH, 16):
                for stage in stages:
                    address = stage + row * staged.PITCH + offset
                    ptx.store("shared", address, [0] * 4, row >= present)

    def _quantize(self, work: Work, half: Value) -> None:
        """The warpgroup's 128 rows."""
        warp, stage, hidden = self.consumer.warp, self.consumer.released.stage, self.spec.problem.n
        above, first = TILE * (warp >> 2), 32 * (warp & 3)
        stages = stage, ptx.unsigned_divmod(stage + 1, self.spec.stages)[1]
        panels = [self.memory_of(x) + above * staged.PITCH for x in stages]
        row, column, rows = work.row + above, work.column + half * hidden, self.rows_of(work)
        lines = staged.read_rows(panels, first, 4), staged.read_columns(panels, first, 4)
        self.release(2)
        staged.store_lines(self.part.plain, Place(row + first, rows, column, 2 * hidden), lines[0])
        with when(self.part.transposed.data != 0):
            place = Place(column + first, 2 * hidden, row, rows)
            staged.store_lines(self.part.transposed, place, lines[1])
