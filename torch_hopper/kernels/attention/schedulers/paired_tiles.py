"""The tile scheduler for dense and packed sequences.

Under a triangular mask, a work item is a long tile and the short one that completes it. The long
tile walks towards the diagonal and the short one away from it, so that all CTAs on one head read
the same columns at the same time. The last heads stay unpaired, and come longest first, to even out
the end.
"""

from collections.abc import Callable
from typing import NamedTuple

from ....specs.attention import parts
from ....specs.attention.parts import MAX_LENGTH
from ...common import ptx
from ...common.dsl import Boolean, Int32, Value, Var, either, loop, maximum, select, when
from ...common.segments import SegmentSearch
from ..masks.band import Band
from ..work import Work
from .scheduler import Scheduler


class _WorkItem(NamedTuple):
    index: Value
    """Counts pairs where `paired`, and otherwise single tiles."""
    paired: Value
    second: Value


class PairedTiles(Scheduler[parts.PairedTiles]):
    mask: Band

    def run(self, start: Callable[[Work], None]) -> None:
        self._search, self._is_triangular = SegmentSearch(), self.part.triangular != 0
        with self.dynamic_scheduler.each() as (number, self._more):
            paired = number < self.part.pairs
            index = select(paired, number, number - self.part.pairs)
            for second in loop(0, 1 + Int32(paired)):
                self._start_tile(_WorkItem(index, paired, second), start)

    def _start_tile(self, item: _WorkItem, start: Callable[[Work], None]) -> None:
        fields = [Var(Int32(default)) for default in Work()]
        found, is_long = Var(Boolean(False)), Var(Boolean(False))

        def locate(search: Callable[[_WorkItem], tuple[Work, Value, Value]]) -> None:
            work, *facts = search(item)
            for var, value in zip([*fields, found, is_long], [*work, *facts], strict=True):
                var.set(value)

        if self.spec.padding:  # which is never packed, and needs the search's registers
            locate(self._dense)
        else:
            either(self.rows.packed, lambda: locate(self._packed), lambda: locate(self._dense))
        with when(found.get()):
            start(self._complete(Work(*(var.get() for var in fields)), is_long.get()))

    def _tile(
        self, item: _WorkItem, heads: Value, tiles: Value, first_single_head: Value
    ) -> tuple[Value, Value, Value]:
        """An item's head and first row, and whether it is among the longer half of the tiles."""
        # Two heads make `tiles` pairs, so that an odd count leaves no tile alone.
        outer, inner = ptx.unsigned_divmod(item.index, tiles)
        is_upper = 2 * inner >= tiles
        takes_inner = is_upper == (item.second != 0)
        odd_head = select(takes_inner, is_upper, 2 * inner + 1 >= tiles)
        by_rank = ptx.unsigned_divmod(item.index, heads - first_single_head)
        head = first_single_head + select(self._is_triangular, by_rank[1], outer)
        head = select(item.paired, 2 * outer + Int32(odd_head), head)
        rank = select(self._is_triangular, by_rank[0], inner)
        rank = select(item.paired, select(takes_inner, inner, tiles - 1 - inner), rank)
        tile = select(self.mask.after < MAX_LENGTH, tiles - 1 - rank, rank)
        return head, tile * self.spec.tiling.rows, 2 * rank < tiles

    def _dense(self, item: _WorkItem) -> tuple[Work, Value, Value]:
        heads = self.spec.problem.batches * self.part.heads
        tiles = ptx.ceil_div(self.rows.length, self.spec.tiling.rows)
        more = item.paired | (item.index < (heads - self.part.paired_heads) * tiles)
        self._more.set(more)
        head, row, is_long = self._tile(item, heads, tiles, self.part.paired_heads)
        swaps = self.part.batches_first != 0
        inners = select(swaps, self.spec.problem.batches, self.part.heads)
        outer, inner = ptx.unsigned_divmod(head, inners)
        batch, head = select(swaps, inner, outer), select(swaps, outer, inner)
        work = Work(row=row, head=head, batch=batch, sequence=batch)
        work = work._replace(rows=self.rows.length, columns=self.columns.length)
        return work, more, is_long

    def _packed(self, item: _WorkItem) -> tuple[Work, Value, Value]:
        work_per_tile = select(item.paired, (self.part.heads + 1) >> 1, self.part.heads)

        def work_of(segment: Value) -> Value:
            return (
                ptx.ceil_div(self.rows.segment(segment)[1], self.spec.tiling.rows) * work_per_tile
            )

        self._search.seek(item.index, self.rows.segments, work_of)
        segment = self._search.segment.get()
        self._more.set(segment < self.rows.segments)
        row_origin, rows = self.rows.segment(segment)
        column_origin, columns = self.columns.segment(segment)
        local = item._replace(index=item.index - self._search.first_index.get())
        tiles = maximum(ptx.ceil_div(rows, self.spec.tiling.rows), 1)
        head, row, is_long = self._tile(local, self.part.heads, tiles, 0)
        is_sequence = (segment >= 1) & (segment <= self.rows.sequences)
        work = Work(
            row=row,
            rows=rows,
            columns=select(is_sequence, columns, 0),
            head=head,
            sequence=select(is_sequence, segment - 1, -1),
            row_origin=row_origin,
            column_origin=column_origin,
        )
        return work, self._more.get() & (head < self.part.heads), is_long

    def _complete(self, work: Work, is_long: Value) -> Work:
        descends = self._is_triangular & (is_long != (self.mask.after < MAX_LENGTH))
        # Under a window, tiles of keys reach the queries that they share together.
        rotates = ~self._is_triangular if self.transposed else None
        return self.iterator.plan(self.completed(work), descends, rotates)
