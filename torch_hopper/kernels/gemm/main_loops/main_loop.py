"""All of K in one accumulator."""

from typing import TypeVar

from ....specs.base import INT8
from ....specs.gemm import parts
from ...common import wgmma
from ...common.dsl import Float32, Int32, Value, loop, minimum
from ...common.wgmma import Operand, Registers
from ..part import Cta, GemmPart
from ..tile import Consumer
from ..work import Work

_EARLY_BLOCKS = 5
Declared = TypeVar("Declared", bound=parts.MainLoop)


class MainLoop(GemmPart[Declared]):
    @property
    def has_spare_registers(self) -> bool:
        return not self.spec.tiling.ping_pong

    def join(self, cta: Cta) -> None:
        super().join(cta)
        warps = 4 * self.spec.tiling.sharing_warpgroups
        cta.stages.pipeline.add_consumers(warps * cta.stages.cluster_ctas)

    def start(self, consumer: Consumer) -> None:
        self.consumer, self.dtypes = consumer, (self.spec.a.dtype, self.spec.b.dtype)

    def begin(self, work: Work) -> None:
        """Before each tile."""

    def overlap(self, stage: Value) -> None:
        """While the stage's MMAs run."""

    def new_accumulator(self, halves: int = 1) -> Registers:
        zero = Int32(0) if self.spec.a.dtype in INT8 else Float32(0)
        return Registers(self.spec.tiling.columns // halves // 2, zero)

    def operands(self, stage: Value, strip: int) -> tuple[Operand, Operand]:
        spec, index = self.spec, self.consumer.first_strip + strip
        a, b = self.cta.stages.operands(stage, for_wgmma=True)
        a = a.from_panel(index) if spec.a.transposed else a.from_row(64 * index)
        return Operand(a, spec.a.transposed), Operand(b, spec.b.transposed)

    def accumulate(self, blocks: Value) -> list[Registers]:
        """The accumulator of each strip, which is valid after `finish`."""
        consumer = self.consumer
        accumulators = [self.new_accumulator() for _ in consumer.rows]

        def step(accumulate: bool) -> None:
            stage = consumer.read.wait_full()
            consumer.read.advance()
            for strip, result in enumerate(accumulators):
                operands = self.operands(stage, strip)
                wgmma.start_mma(result, *operands, *self.dtypes, accumulate=accumulate)
                if accumulate and strip == 0:  # starting the next strip would delay the release
                    wgmma.finish(pending=1)
                    self.cta.stages.release(consumer.released)
            self.overlap(stage)

        def steps(first: Value, stop: Value) -> None:
            for _ in loop(first, stop):
                step(accumulate=True)

        step(accumulate=False)
        if consumer.deferred:
            steps(1, minimum(blocks, _EARLY_BLOCKS))
            for deferred in consumer.deferred:
                deferred()
        steps(_EARLY_BLOCKS if consumer.deferred else 1, blocks)
        return accumulators

    def finish(self, accumulators: list[Registers]) -> None:
        wgmma.finish(*accumulators)
        self.cta.stages.release(self.consumer.released)
