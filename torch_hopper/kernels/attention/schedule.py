"""Which tiles a persistent block works on. The order is static, so it needs no workspace.

Under a triangular mask, a long tile is paired with the short one that completes it, and pairs are
dealt round the blocks. The long tile walks towards the diagonal and the short one away from it,
so that all blocks on one head read the same columns at the same time. The last heads stay
unpaired, and are dealt longest first, back and forth, to even out the last round.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ...specs.attention import MAX_LENGTH, Problem, Tiling
from ..common import ptx
from ..common.control import Value, Var, either, repeat_while, select, when
from ..common.segments import Extent, TicketSearch
from .band import Band
from .work import Work

_EVERY_PAIR = 2**30


class Schedule(NamedTuple):
    rows: Extent
    columns: Extent
    band: Band
    top_left: Int32
    batches: Int32
    heads: Int32
    """Heads of the output."""
    heads_per_kv_head: Int32
    blocks: Int32
    """The size of the grid."""
    triangular: Boolean
    paired_heads: Int32
    pairs: Int32

    @classmethod
    def create(
        cls,
        problem: Problem,
        q: cute.Tensor,
        k: cute.Tensor,
        heads: Value,
        tiling: Tiling,
        transposed: bool,
        needs_pairs: Value = False,
    ) -> "Schedule":
        """On the host. With `transposed`, rows are keys.

        Where the L2 matters more than an even end, as with `needs_pairs`, no head stays unpaired.
        """
        order = -1 if transposed else 1
        rows, columns = (
            Extent(q.shape[1], problem.query_bounds, problem.sequences),
            Extent(k.shape[1], problem.key_bounds, problem.sequences),
        )[::order]
        band = Band(*(problem.left, problem.right)[::order])
        triangular = (band.before == MAX_LENGTH) != (band.after == MAX_LENGTH)
        tiles = ptx.ceil_div(rows.length, tiling.rows)
        all_heads = q.shape[0] * heads
        blocks = select(
            rows.packed, problem.processors, ptx.minimum(problem.processors, tiles * all_heads)
        )
        paired_rounds = ptx.maximum(ptx.unsigned_divmod(tiles * all_heads, 2 * blocks)[0] - 1, 0)
        head_pairs = select(triangular, ptx.unsigned_divmod(paired_rounds * blocks, tiles)[0], 0)
        rounds = ptx.ceil_div(tiles * all_heads, 2 * blocks)
        ends_evenly = Int64(tiles * all_heads) * 20 >= Int64(rounds * blocks) * 38
        needs_pairs = (tiles <= tiling.paired_tiles) | needs_pairs
        head_pairs = select(triangular & needs_pairs & ends_evenly, all_heads >> 1, head_pairs)
        pairs = select(rows.packed & triangular, _EVERY_PAIR, head_pairs * tiles)
        return cls(
            rows,
            columns,
            band,
            problem.top_left,
            q.shape[0],
            heads,
            ptx.unsigned_divmod(heads, k.shape[2])[0],
            blocks,
            triangular,
            2 * head_pairs,
            pairs,
        )


class _Ticket(NamedTuple):
    index: Value
    """Counts pairs where `paired`, and otherwise single tiles."""
    paired: Value
    second: Value


class Planner:
    """One warp walks through this block's tiles."""

    def __init__(self, schedule: Schedule, tiling: Tiling, rotates: bool) -> None:
        """With `rotates`, tiles under a window reach the columns that they share together."""
        self._schedule, self._tiling, self._rotates = schedule, tiling, rotates
        self._more = Var(Boolean(True))
        self._search = TicketSearch()

    def run(self, start: Callable[[Work], None]) -> None:
        schedule = self._schedule
        step = Var(Int32(0))
        with repeat_while(self._more.get):
            ticket = self._ticket(step.get())
            step.add(1)
            fields = [Var(Int32(default)) for default in Work()]
            found, is_long = Var(Boolean(False)), Var(Boolean(False))

            def locate(search: Callable[[_Ticket], tuple[Work, Value, Value]]) -> None:
                work, exists, in_long_half = search(ticket)
                for var, value in zip(
                    [*fields, found, is_long], [*work, exists, in_long_half], strict=True
                ):
                    var.set(value)

            either(schedule.rows.packed, lambda: locate(self._packed), lambda: locate(self._dense))
            with when(found.get()):
                start(self._complete(Work(*(var.get() for var in fields)), is_long.get()))

    def _ticket(self, step: Value) -> _Ticket:
        blocks, pairs = self._schedule.blocks, self._schedule.pairs
        block = cute.arch.block_idx()[0]
        paired_rounds = ptx.ceil_div(pairs, blocks)
        pair = (step >> 1) * blocks + block
        wave = step - 2 * paired_rounds
        dealt = (paired_rounds + wave) * blocks + select((wave & 1) == 0, block, blocks - 1 - block)
        # A block that finds no pair in the last paired round takes one long tile in its place.
        single = select(wave >= 0, dealt - pairs, select((step & 1) == 0, pair - pairs, -1))
        paired = pair < pairs
        return _Ticket(select(paired, pair, single), paired, step & 1)

    def _tile(
        self, ticket: _Ticket, heads: Value, tiles: Value, first_single_head: Value
    ) -> tuple[Value, Value, Value]:
        """A ticket's head and first row, and whether it is among the longer half of the tiles."""
        schedule = self._schedule
        # Two heads make `tiles` pairs, so that an odd count leaves no tile alone.
        outer, inner = ptx.unsigned_divmod(ticket.index, tiles)
        is_upper = 2 * inner >= tiles
        takes_inner = is_upper == (ticket.second != 0)
        odd_head = select(takes_inner, is_upper, 2 * inner + 1 >= tiles)
        by_rank = ptx.unsigned_divmod(ticket.index, heads - first_single_head)
        head = first_single_head + select(schedule.triangular, by_rank[1], outer)
        head = select(ticket.paired, 2 * outer + Int32(odd_head), head)
        rank = select(schedule.triangular, by_rank[0], inner)
        rank = select(ticket.paired, select(takes_inner, inner, tiles - 1 - inner), rank)
        tile = select(schedule.band.after < MAX_LENGTH, tiles - 1 - rank, rank)
        return head, tile * self._tiling.rows, 2 * rank < tiles

    def _dense(self, ticket: _Ticket) -> tuple[Work, Value, Value]:
        schedule = self._schedule
        heads = schedule.batches * schedule.heads
        tiles = ptx.ceil_div(schedule.rows.length, self._tiling.rows)
        more = ticket.paired | (ticket.index < (heads - schedule.paired_heads) * tiles)
        self._more.set(more)
        head, row, is_long = self._tile(ticket, heads, tiles, schedule.paired_heads)
        batch, head = ptx.unsigned_divmod(head, schedule.heads)
        work = Work(row=row, head=head, batch=batch, sequence=batch)
        work = work._replace(rows=schedule.rows.length, columns=schedule.columns.length)
        return work, more & (ticket.index >= 0), is_long

    def _packed(self, ticket: _Ticket) -> tuple[Work, Value, Value]:
        schedule = self._schedule
        tickets_per_tile = select(ticket.paired, (schedule.heads + 1) >> 1, schedule.heads)

        def tickets_of(segment: Value) -> Value:
            return (
                ptx.ceil_div(schedule.rows.segment(segment)[1], self._tiling.rows)
                * tickets_per_tile
            )

        self._search.seek(ticket.index, schedule.rows.segments, tickets_of)
        segment = self._search.segment.get()
        self._more.set(segment < schedule.rows.segments)
        row_origin, rows = schedule.rows.segment(segment)
        column_origin, columns = schedule.columns.segment(segment)
        local = ticket._replace(index=ticket.index - self._search.first_ticket.get())
        tiles = ptx.maximum(ptx.ceil_div(rows, self._tiling.rows), 1)
        head, row, is_long = self._tile(local, schedule.heads, tiles, 0)
        is_sequence = (segment >= 1) & (segment <= schedule.rows.sequences)
        work = Work(
            row=row,
            rows=rows,
            columns=select(is_sequence, columns, 0),
            head=head,
            sequence=select(is_sequence, segment - 1, -1),
            row_origin=row_origin,
            column_origin=column_origin,
        )
        return work, self._more.get() & (head < schedule.heads), is_long

    def _complete(self, work: Work, is_long: Value) -> Work:
        schedule, block = self._schedule, self._tiling.block
        work = work._replace(shift=select(schedule.top_left != 0, 0, work.columns - work.rows))
        first, blocks = schedule.band.block_range(work, self._tiling.rows, block)
        descends = schedule.triangular & (is_long != (schedule.band.after < MAX_LENGTH))
        first = select(descends, first + (blocks - 1) * block, first)
        if self._rotates:
            count = ptx.maximum(blocks, 1)
            behind = ptx.unsigned_divmod(ptx.unsigned_divmod(first, block)[0], count)[1]
            rotation = select(schedule.triangular | (behind == 0), 0, count - behind)
            work = work._replace(rotation=rotation)
        # A tile that sees nothing visits one block past the end, which reads as zeros.
        return work._replace(
            blocks=ptx.maximum(blocks, 1),
            first_column=select(blocks > 0, first, work.columns),
            column_step=select(descends, -block, block),
            kv_head=ptx.unsigned_divmod(work.head, schedule.heads_per_kv_head)[0],
        )
