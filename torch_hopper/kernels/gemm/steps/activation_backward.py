"""Differentiates an activation whose output's gradient the accumulators are.

It gives the gradient of the activation's input, and computes the output again. Each warp takes one
panel at a time through its own slots: TMA brings the input, the results replace it, and TMA stores
them. The other warpgroup's main loop hides the waits.
"""

from collections.abc import Sequence
from typing import TypeVar

from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ....specs.gemm.parts import GATED
from ...common import ptx, tma
from ...common.dsl import Value, when
from ...common.kernel import Maps
from ...common.pipeline import Pipeline, PipelineState
from ...common.shared import Tile
from ...common.wgmma import row_of
from ..activations import differentiate
from ..layout import Layout
from ..part import Cta
from ..tile import Consumer, OutputTile, describe_output, panel_width
from ..work import Work
from .step import Step

Declared = TypeVar("Declared", bound=parts.ActivationBackward)


class ActivationBackward(Step[Declared]):
    def __init__(self, part: Declared, spec: Gemm) -> None:
        super().__init__(part, spec)
        self._halves, self._width = 1 + (part.name in GATED), panel_width(spec)
        self._input = Layout(spec, is_operand=False, halves=self._halves)
        self._output = Layout(spec, is_operand=False, halves=self._halves + 1)

    def tensor_maps(self) -> Maps:
        return {
            "out": describe_output(self.spec, self._output, self.part.matrix),
            "preact": describe_output(self.spec, self._input, self.part.preact),
        }

    def join(self, cta: Cta) -> None:
        super().join(cta)
        self._pipelines = [Pipeline(cta.arena, 1).add_producers() for _ in range(cta.warps)]

    def start(self, consumer: Consumer) -> None:
        super().start(consumer)
        self._arrivals = PipelineState(Pipeline.one_of(self._pipelines, consumer.warp))
        slots = (consumer.writer.slot(consumer.warp, i) for i in range(self._halves + 1))
        self._slots = [Tile(slot, 16, self._width) for slot in slots]
        self._panels = [
            (strip, row, column)
            for strip, row in enumerate(consumer.rows)
            for column in range(0, self.spec.tiling.columns, self._width)
        ]

    def _boxes(self, layout: Layout, work: Work, panel: int) -> list[tuple[Tile, list[Value]]]:
        _, row, column = self._panels[panel]
        slots = self._slots if layout is self._output else self._slots[:-1]
        return [
            (slot, [work.column + column, *layout.coordinates(work, work.row + row, half)])
            for half, slot in enumerate(slots)
        ]

    def _request(self, work: Work, panel: int) -> None:
        boxes, full = self._boxes(self._input, work, panel), self._arrivals.full
        tma.wait_sources_read()
        with when(ptx.elected()):
            full.arrive_expecting(sum(slot.size for slot, _ in boxes))
            for slot, (column, *outer) in boxes:
                descriptor = self.cta.maps["preact"]
                tma.load_tile(descriptor, slot, outer, full, column, policy=tma.EVICT_FIRST)

    def begin(self, work: Work) -> None:
        self._request(work, 0)

    def apply(self, tile: OutputTile) -> None:
        work = Work(*map(ptx.uniform, tile.work))
        for panel, (strip, _, column) in enumerate(self._panels):
            if panel:
                self._request(work, panel)
            if panel + 1 < len(self._panels):
                with when(ptx.elected()):
                    for _, place in self._boxes(self._input, work, panel + 1):
                        tma.prefetch_box(tile.maps["preact"], place)
            self._arrivals.wait_full()
            self._arrivals.advance()
            grads = tile.accumulators[strip].get()[column // 2 : (column + self._width) // 2]
            self._replace(grads, strip)
            ptx.finish_shared_accesses()
            with when(ptx.elected()):
                for slot, place in self._boxes(self._output, work, panel):
                    tma.store_tile(tile.maps["out"], slot.address, place)
                tma.commit_stores()
            if column + self._width == self.spec.tiling.columns:
                self.end_strip(work, strip)

    def results(self, strip: int, row: int, grad: Value, *inputs: Value) -> list[Value]:
        """Of an element in the first or the second of this thread's rows of a strip."""
        return differentiate(self.part.name, grad, *inputs)

    def end_strip(self, work: Work, strip: int) -> None:
        pass

    def _replace(self, grads: Sequence[Value], strip: int) -> None:
        dtype = self.part.dtype
        for column in range(0, self._width, 16):
            inputs = (ptx.unpack(slot.read_block(column), dtype) for slot in self._slots[:-1])
            elements = zip(grads[column // 2 : column // 2 + 8], *inputs, strict=True)
            results = [
                self.results(strip, row_of(i), *element) for i, element in enumerate(elements)
            ]
            for slot, values in zip(self._slots, zip(*results, strict=True), strict=True):
                slot.write_block(column, ptx.pack(values, dtype))
