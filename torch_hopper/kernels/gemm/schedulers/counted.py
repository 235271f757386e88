"""One GEMM whose M or K ends at a count on the device."""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Int32, Value, minimum, select
from ..logits import counted_rows
from ..work import Work
from .scheduler import Scheduler


class Counted(Scheduler[parts.Counted]):
    def prepare(self) -> None:
        problem, name = self.spec.problem, self.part.dimension
        size = minimum(counted_rows(self.part.count), getattr(problem, name))
        self._problem = problem._replace(**{name: ptx.uniform(size)})

    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        (m, n, k, batches), block_k = self._problem, self.spec.block_k
        grid = self.grid(m, n)
        batch, index = ptx.unsigned_divmod(tile_index, grid[0] * grid[1])
        work = self.place(index, grid, k)
        each, extra = ptx.unsigned_divmod(work.blocks, batches)
        blocks, first = each + Int32(batch < extra), batch * each + minimum(batch, extra)
        # An empty sum multiplies one block from past the end of K, which reads as zeros.
        is_empty = (k == 0) | (blocks == 0)
        first = select(is_empty, ptx.ceil_div(self.spec.problem.k, block_k), first)
        work = work._replace(
            blocks=select(is_empty, 1, blocks), first_k=first * block_k, batch=batch
        )
        return work, (m > 0) & (batch < batches) & ((k > 0) | (self.part.accumulates == 0))
