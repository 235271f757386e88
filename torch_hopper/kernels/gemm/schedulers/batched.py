"""GEMMs of one size, whose K may be split."""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Int32, Value, minimum
from ..work import Work
from .scheduler import Scheduler


class Batched(Scheduler[parts.Batched]):
    starts_early = True

    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        problem, splits = self.spec.problem, self.spec.raster.splits
        grid = self.grid(problem.m, problem.n)
        part, index = ptx.unsigned_divmod(tile_index, grid[0] * grid[1])
        batch, split = ptx.unsigned_divmod(part, splits)
        work = self.place(index, grid, problem.k)
        each, extra = ptx.unsigned_divmod(work.blocks, splits)
        return work._replace(
            blocks=each + Int32(split < extra),
            first_k=(split * each + minimum(split, extra)) * self.spec.block_k,
            batch=batch,
            split=split,
            takes_addends=Int32(split == 0),
        ), batch < problem.batches
