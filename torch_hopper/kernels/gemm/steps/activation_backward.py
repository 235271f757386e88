"""Differentiates an activation whose output's gradient the accumulators are.

It gives the gradient of the activation's input, and computes the output again. Each warp takes one
panel at a time through its own slots: TMA brings the input, the results replace it, and TMA stores
them. The other warpgroup's main loop hides the waits.

The panels are a loop, and each moves its accumulators into the same registers. Unrolled, they would
be twice the size of the instruction cache.
"""

from collections.abc import Sequence
from typing import TypeVar

from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ....specs.gemm.parts import GATED
from ...common import ptx, tma
from ...common.dsl import Float32, Value, loop, when
from ...common.kernel import Maps
from ...common.pipeline import Pipeline, PipelineState
from ...common.shared import Tile
from ...common.wgmma import Registers, row_of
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
        self.panels_per_strip = spec.tiling.columns // self._width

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

    def corner(self, work: Work, panel: Value) -> tuple[Value, Value]:
        """The first row and column of this warp's part of a panel."""
        strip, index = ptx.unsigned_divmod(panel, self.panels_per_strip)
        return work.row + self.consumer.rows[0] + 64 * strip, work.column + self._width * index

    def _boxes(self, layout: Layout, work: Work, panel: Value) -> list[tuple[Tile, list[Value]]]:
        row, column = self.corner(work, panel)
        slots = self._slots if layout is self._output else self._slots[:-1]
        return [
            (slot, [column, *layout.coordinates(work, row, half)])
            for half, slot in enumerate(slots)
        ]

    def _request(self, work: Work, panel: Value) -> None:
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
        work, size = Work(*map(ptx.uniform, tile.work)), self._width // 2
        values = [value for strip in tile.accumulators for value in strip.get()]
        first, *later = (values[at : at + size] for at in range(0, len(values), size))
        grads = Registers(size, Float32(0))
        grads.set(first)
        for panel in loop(0, 1 + len(later)):
            with when(ptx.elected() & (panel < len(later))):
                for _, place in self._boxes(self._input, work, panel + 1):
                    tma.prefetch_box(tile.maps["preact"], place)
            self._arrivals.wait_full()
            self._arrivals.advance()
            self._replace(grads.get())
            ptx.finish_shared_accesses()
            with when(ptx.elected()):
                for slot, place in self._boxes(self._output, work, panel):
                    tma.store_tile(tile.maps["out"], slot.address, place)
                tma.commit_stores()
            with when(panel < len(later)):
                self._request(work, panel + 1)
            self.end_panel(work, panel)
            for index, following in enumerate(later):
                with when(panel == index):
                    grads.set(following)
                    grads.pin()

    def results(self, row: int, grad: Value, *inputs: Value) -> list[Value]:
        """Of an element in the first or the second of this thread's rows of a strip."""
        return differentiate(self.part.name, grad, *inputs)

    def end_panel(self, work: Work, panel: Value) -> None:
        pass

    def _replace(self, grads: Sequence[Value]) -> None:
        dtype = self.part.dtype
        for column in range(0, self._width, 16):
            inputs = (ptx.unpack(slot.read_block(column), dtype) for slot in self._slots[:-1])
            elements = zip(grads[column // 2 : column // 2 + 8], *inputs, strict=True)
            results = [self.results(row_of(i), *element) for i, element in enumerate(elements)]
            for slot, values in zip(self._slots, zip(*results, strict=True), strict=True):
                slot.write_block(column, ptx.pack(values, dtype))
