"""What the steps that quantise have in common. They stage their results in the pipeline."""

from typing import TypeVar

from ....specs.quantize import gemms
from ...common import ptx
from ...common.dsl import Value, select
from ...gemm.layout import Layout
from ...gemm.part import Cta
from ...gemm.steps.step import Step
from ...gemm.work import Work

Declared = TypeVar("Declared", bound=gemms.QuantizingOutput)


class QuantizingOutput(Step[Declared]):
    stage_count: int

    @property
    def layout(self) -> Layout:
        """Of the activation's input."""
        return Layout(self.spec, is_operand=False, halves=2)

    def join(self, cta: Cta) -> None:
        super().join(cta)
        assert self.stage_count <= self.spec.stages
        cta.epilogue_stages.append(self.stages)

    def stages(self, work: Work) -> Value:
        return self.stage_count

    def memory_of(self, stage: Value) -> Value:
        return self.cta.stages.memory + stage * self.cta.stages.size

    def next_stage(self) -> Value:
        """Its memory, once it is ready."""
        stage = self.consumer.read.wait_full()
        self.consumer.read.advance()
        return self.memory_of(stage)

    def release(self, stages: int) -> None:
        ptx.finish_shared_accesses()
        for _ in range(stages):
            self.cta.stages.release(self.consumer.released)

    def rows_of(self, work: Work) -> Value:
        """How many exist. None do in a cluster's tile that lies beside the matrix."""
        return select(work.column < self.spec.problem.n, self.spec.problem.m, 0)
