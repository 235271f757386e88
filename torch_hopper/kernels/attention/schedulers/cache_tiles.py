"""A tile for each split of each sequence of a cache. They are dealt round the CTAs."""

from collections.abc import Callable

from ....specs import attention_parts
from ...common import ptx
from ...common.dsl import Int32, cta_index, loop
from ..iterators.split_blocks import SplitBlocks
from ..work import Work
from .scheduler import Scheduler


class CacheTiles(Scheduler[attention_parts.CacheTiles]):
    iterator: SplitBlocks

    def run(self, start: Callable[[Work], None]) -> None:
        problem, rows, splits = self.spec.problem, self.spec.tiling.rows, self.iterator.part.splits
        tiles = ptx.ceil_div(problem.queries, rows)
        tickets = problem.batches * splits * tiles * problem.heads
        for ticket in loop(cta_index(), tickets, self.part.ctas):
            rest, head = ptx.unsigned_divmod(ticket, problem.heads)
            rest, tile = ptx.unsigned_divmod(rest, tiles)
            batch, split = ptx.unsigned_divmod(rest, splits)
            stored = ptx.load("global", ptx.advanced(self.part.lengths, (batch, 4)), Int32)[0]
            work = Work(
                row=tile * rows, rows=problem.queries, columns=ptx.clamp(stored, 0, problem.keys)
            )
            work = work._replace(head=head, kv_head=head, batch=batch, sequence=batch, split=split)
            start(self.iterator.plan(self.mask.aligned(work)))
