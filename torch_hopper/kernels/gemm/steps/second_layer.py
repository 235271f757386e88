"""Multiplies a tile by the next layer's weight, so that the tile never leaves its registers.

That weight passes through B's place in the stages, after the tile's own blocks of K. The output is
computed and stored in parts that are as wide as the tile.
"""

from dataclasses import replace

from ....specs.gemm import back_to_back, parts
from ....specs.gemm.kernels import Gemm
from ...common import ptx, wgmma
from ...common.dsl import Float32, Int32, Value, loop, when
from ...common.kernel import Maps
from ...common.pipeline import PipelineState
from ...common.shared import Tile
from ...common.wgmma import Registers
from ..layout import Layout
from ..loaders.tma_loader import TmaLoader
from ..tile import OutputTile, describe_output
from ..work import Work
from .bias import Bias
from .step import Step


class SecondLayer(Step[back_to_back.SecondLayer]):
    is_lazy = True

    def __init__(self, part: back_to_back.SecondLayer, spec: Gemm) -> None:
        super().__init__(part, spec)
        self._width, self._blocks = spec.tile_width, range(spec.tile_width // spec.block_k)
        self._layer = layer = replace(
            spec,
            b=parts.TmaLoader(part.dtype, matrix=part.weight),
            tile=f"128x{self._width}",
            problem=spec.problem._replace(n=part.width, k=spec.problem.n),
        )
        self._loader, self._layout = TmaLoader(layer.b, layer, "b"), Layout(layer, is_operand=False)
        self._bias = Bias(parts.Bias(vectors=part.bias, is_float32=part.is_float32), layer)

    def tensor_maps(self) -> Maps:
        out = describe_output(self._layer, self._layout, self.part.matrix)
        return {"out": out, "second_weight": self._loader.tensor_maps()["b"]}

    def _weight(self, stage: Value, for_wgmma: bool = False) -> Tile:
        return replace(self.cta.stages.operands(stage, for_wgmma)[1], rows=self._width)

    def load(self, state: PipelineState, work: Work) -> None:
        maps = {"b": self.cta.maps["second_weight"]}
        for column in loop(0, self.part.width, self._width):
            for block in loop(0, len(self._blocks)):
                tile = self._weight(state.wait_empty())
                with when(ptx.elected()):
                    state.full.arrive_expecting(self._loader.expected_bytes)
                    self._loader.load(maps, tile, work._replace(column=column), block, state.full)
                state.advance()

    def apply(self, tile: OutputTile) -> None:
        consumer, values = self.consumer, tile.accumulators[0].get()
        activated = [tile.element(values, index) for index in range(self._width // 2)]
        words, hidden = ptx.pack(activated, self.part.dtype), []
        for block in self._blocks:
            hidden.append(Registers(16, Int32(0)))
            hidden[-1].set(words[16 * block : 16 * block + 16])
            hidden[-1].pin()
        for column in loop(0, self.part.width, self._width):
            work = tile.work._replace(column=column)
            out = OutputTile(self._layer, consumer, work, tile.maps, [self._product(hidden)])
            self._bias.apply(out)
            panels = out.panels(tile.maps["out"], self._layout)
            consumer.writer.write_panels(consumer.warp, out.panel_count, panels)

    def _product(self, hidden: list[Registers]) -> Registers:
        consumer, result = self.consumer, Registers(self._width // 2, Float32(0))
        for block, left in enumerate(hidden):
            right = wgmma.by_rows(self._weight(consumer.read.wait_full(), for_wgmma=True))
            consumer.read.advance()
            wgmma.start_mma(result, left, right, self.part.dtype, accumulate=block > 0)
            if block:
                wgmma.finish(pending=1)
                self.cta.stages.release(consumer.released)
        wgmma.finish(result)
        self.cta.stages.release(consumer.released)
        return result
