"""Tiles whose lengths only the device knows.

They come head by head, so that CTAs share keys in the L2. Those of the last heads come together and
longest first, to even out the end.
"""

from collections.abc import Callable

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Int32, maximum, select, when
from ..masks.bit_mask import BitMask
from ..work import Work
from .scheduler import Scheduler


class ListedTiles(Scheduler[parts.ListedTiles]):
    mask: BitMask

    def run(self, start: Callable[[Work], None]) -> None:
        part, tables = self.part, self.mask.tables
        with self.dynamic_scheduler.each() as (tile_index, more):
            heads = self.spec.problem.batches * part.heads
            more.set(tile_index < heads * tables.rows)
            with when(more.get()):
                first_sorted = heads - part.sorted_heads
                late = tile_index - first_sorted * tables.rows
                rank, member = ptx.unsigned_divmod(late, maximum(part.sorted_heads, 1))
                head, tile = ptx.unsigned_divmod(tile_index, tables.rows)
                head = select(late >= 0, first_sorted + member, head)
                batch, head = ptx.unsigned_divmod(head, part.heads)
                header = tables.header(tables.first_line(batch, head) + rank)
                tile = ptx.load_over("global", header, [tile], late >= 0, offset=4)[0]
                work = Work(row=tile * Int32(self.spec.tiling.rows), head=head, batch=batch)
                work = work._replace(rows=self.rows.length, columns=self.columns.length)
                start(self.iterator.plan(self.completed(work._replace(sequence=batch))))
