"""Groups of rows. The rows past the last group may be one more, of zeros."""

from ....specs.gemm import parts
from ...common.dsl import Int32, Value, select
from ..work import Work
from .scheduler import Scheduler


class GroupedM(Scheduler[parts.GroupedM]):
    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        problem = self.spec.problem

        def rows_of(group: Value) -> tuple[Value, Value]:
            return self.group(self.part.offsets, group, problem.m)

        work, exists = self.seek(
            tile_index,
            problem.batches + self.part.has_rest,
            lambda group: problem._replace(m=rows_of(group)[1]),
        )
        origin, length = rows_of(work.batch)
        # The rest multiplies one block from past the end of K, which reads as zeros.
        is_rest = work.batch == problem.batches
        return work._replace(
            blocks=select(is_rest, 1, work.blocks),
            first_k=select(is_rest, work.blocks * self.spec.block_k, 0),
            row=origin + work.row,
            group_end=origin + length,
            takes_addends=Int32(~is_rest),
        ), exists
