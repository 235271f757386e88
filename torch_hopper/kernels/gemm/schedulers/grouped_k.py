"""Groups of K, each of which gives one batch of the output."""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Value
from ..work import Work
from .scheduler import Scheduler


class GroupedK(Scheduler[parts.GroupedK]):
    @property
    def is_busy(self) -> bool:
        return not self.spec.tiling.ping_pong

    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        problem = self.spec.problem
        grid = self.grid(problem.m, problem.n)
        group, index = ptx.unsigned_divmod(tile_index, grid[0] * grid[1])
        origin, length = self.group(self.part.offsets, group, problem.k)
        work = self.place(index, grid, length)
        work = work._replace(first_k=origin, batch=group, group_end=origin + length)
        return work, group < problem.batches
