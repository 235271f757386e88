"""A tile for each split of each sequence of a cache."""

from collections.abc import Callable

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Int32, when
from ..iterators.split_blocks import SplitBlocks
from ..work import Work
from .scheduler import Scheduler


class CacheTiles(Scheduler[parts.CacheTiles]):
    iterator: SplitBlocks

    def run(self, start: Callable[[Work], None]) -> None:
        problem, rows, splits = self.spec.problem, self.spec.tiling.rows, self.iterator.part.splits
        tiles = ptx.ceil_div(problem.queries, rows)
        with self.dynamic_scheduler.each() as (tile_index, more):
            rest, head = ptx.unsigned_divmod(tile_index, problem.heads)
            rest, tile = ptx.unsigned_divmod(rest, tiles)
            batch, split = ptx.unsigned_divmod(rest, splits)
            more.set(batch < problem.batches)
            with when(more.get()):
                address, lengths = ptx.advanced(self.part.lengths, (batch, 4)), self.part.lengths
                stored = ptx.load_over("global", address, [problem.keys], lengths != 0)[0]
                work = Work(row=tile * rows, rows=problem.queries, split=split)
                address, starts = ptx.advanced(self.part.starts, (batch, 4)), self.part.starts
                padding = ptx.load("global", address, Int32, guard=starts != 0)[0]
                stop = ptx.clamp(stored, 0, problem.keys)
                first = ptx.clamp(padding, 0, stop)
                work = work._replace(columns=stop - first, column_origin=first, head=head)
                work = work._replace(kv_head=head, batch=batch, sequence=batch)
                start(self.iterator.plan(self.mask.aligned(work)))
