"""Stores a gate's two halves, and quantises their activation.

It borrows two stages. Each holds one warpgroup's rows of the halves on their way out, and then one
panel of the activation. The warps' slots hold their largest magnitudes.
"""

from ....specs.quantize import gemms
from ...common import ptx, tma
from ...common.dsl import Float32, Int32, Value, instruction, maximum, select, when
from ...common.kernel import Maps
from ...common.pipeline import PipelineState
from ...common.writers import PanelWriter
from ...gemm.activations import differentiate
from ...gemm.tile import OutputTile, describe_output
from ...gemm.work import Work
from .. import staged
from ..staged import Place
from .quantizing_output import QuantizingOutput

_WARP_BYTES = 8192
"""Of its 16 rows of both halves."""


class QuantizedActivation(QuantizingOutput[gemms.QuantizedActivation]):
    stage_count = 2

    def tensor_maps(self) -> Maps:
        return {"out": describe_output(self.spec, self.layout, self.part.matrix)}

    def load(self, state: PipelineState, work: Work) -> None:
        for _ in range(self.stage_count):
            state.wait_empty()
            state.full.arrive()
            state.advance()

    def apply(self, tile: OutputTile) -> None:
        warp, work, part = self.consumer.warp, tile.work, self.part
        stages = [self.next_stage() for _ in range(self.stage_count)]
        writer = PanelWriter(select(warp < 4, *stages), _WARP_BYTES)
        writer.write_panels(warp & 3, tile.panel_count, tile.panels(tile.maps["out"], self.layout))

        panels, values = [stage + 4 * _WARP_BYTES for stage in stages], tile.accumulators[0].get()
        pairs = zip(values[:64], values[64:], strict=True)
        results = [differentiate(part.name, Float32(0), *pair)[-1] for pair in pairs]
        words = ptx.pack(results, staged.STAGED)
        for panel, first in zip(panels, (0, 16), strict=True):
            staged.write_rows(panel, 16 * warp, words[first : first + 16])
        rows, width = self.rows_of(work), self.spec.problem.n
        amax = self._tile_amax(words, rows - work.row)

        place = Place(work.row + 16 * warp, rows, work.column, width)
        staged.store_lines(part.plain, place, staged.read_rows(panels, 16 * warp, 2))
        columns = staged.read_columns(panels, 16 * warp, 2)
        tma.wait_sources_read()
        self.release(self.stage_count)
        with when(part.transposed.data != 0):
            place = Place(work.column + 16 * warp, width, work.row, rows)
            staged.store_lines(part.transposed, place, columns, amax)

    def _tile_amax(self, words: list[Value], rows: Value) -> Value:
        """Of its first `rows`, as the rest may hold anything. Its barrier completes the panels."""
        entries, row = self.consumer.writer.slot(0, 0), self.consumer.rows[0]
        upper, lower = (
            select(row + (ptx.lane_index() >> 2) + 8 * i < rows, staged.amax_bits(words[i::2]), 0)
            for i in (0, 1)
        )
        amax = ptx.lanes_reduce(maximum, maximum(upper, lower), 32)
        ptx.store("shared", entries + 4 * self.consumer.warp, [amax], ptx.lane_index() == 0)
        instruction("bar.sync $0, 256;", 1)
        of_warps = [x for at in (0, 16) for x in ptx.load("shared", entries, Int32, 4, offset=at)]
        return ptx.tree_reduce(maximum, of_warps)
