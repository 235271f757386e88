"""Which tiles a persistent cluster works on. Ticket t goes to cluster t modulo their number."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from ...specs.gemm import Gemm, Problem, Raster
from ..common import cluster, ptx
from ..common.control import Value, Var, repeat_while, select, when
from ..common.segments import FAR, TicketSearch


class Work(NamedTuple):
    blocks: Value = 0
    """Of K. At least 1; 0 ends the queue."""
    depth: Value = 0
    """Where they start."""
    row: Value = 0
    column: Value = 0
    batch: Value = 0
    end: Value = 0
    """Of the group, along the dimension that is divided."""
    split: Value = 0
    """Only split 0 adds the bias and C. The rows past the last group count as split 1."""


class Planner:
    def __init__(self, spec: Gemm, problem: Problem, raster: Raster, offsets: Value) -> None:
        self._spec, self._problem, self._raster, self._offsets = spec, problem, raster, offsets
        self._tile_rows = spec.tiling.rows
        self._tile_columns = spec.tiling.columns // (1 + spec.is_gated)
        self._search = TicketSearch()

    def run(
        self, start: Callable[[Work], None], sizes_of: Callable[[Value], Problem] | None
    ) -> None:
        """A list tells the sizes of its products through `sizes_of`."""
        ticket, more = Var(cluster.index()), Var(Boolean(True))
        with repeat_while(more.get):
            if sizes_of:
                work, exists = self._listed(ticket.get(), sizes_of)
            elif self._spec.grouping == "rows":
                work, exists = self._grouped_rows(ticket.get())
            else:
                work, exists = self._batched(ticket.get())
            with when(exists):
                start(work)
            more.set(exists)
            ticket.add(self._raster.clusters)

    def _grid(self, m: Value, n: Value) -> tuple[Value, Value]:
        """How many of a cluster's tiles cover an output."""
        return (
            ptx.ceil_div(m, self._tile_rows * self._raster.cluster_rows),
            ptx.ceil_div(n, self._tile_columns * self._raster.cluster_columns),
        )

    def _place(self, index: Value, grid: tuple[Value, Value], k: Value) -> Work:
        """Bands are swept back and forth, so that a turn finds its operand still in the L2."""
        raster, flipped = self._raster, self._raster.bands_of_columns != 0
        across, along = select(flipped, grid[1], grid[0]), select(flipped, grid[0], grid[1])
        band, within = ptx.unsigned_divmod(index, raster.band * along)
        step, lane = ptx.unsigned_divmod(
            within, ptx.minimum(raster.band, across - band * raster.band)
        )
        step, lane = select((band & 1) == 0, step, along - 1 - step), band * raster.band + lane
        row = select(flipped, step, lane) * raster.cluster_rows
        column = select(flipped, lane, step) * raster.cluster_columns
        return Work(
            blocks=ptx.maximum(ptx.ceil_div(k, self._spec.block_depth), 1),
            row=(row + (cluster.rank() & (raster.cluster_rows - 1))) * self._tile_rows,
            column=(column + (cluster.rank() & (raster.cluster_columns - 1))) * self._tile_columns,
        )

    def _batched(self, ticket: Value) -> tuple[Work, Value]:
        problem, splits = self._problem, self._raster.splits
        grid = self._grid(problem.m, problem.n)
        part, index = ptx.unsigned_divmod(ticket, grid[0] * grid[1])
        batch, split = ptx.unsigned_divmod(part, splits)
        if self._spec.grouping == "depth":
            origin, length = self._group(batch, problem.k)
            work = self._place(index, grid, length)._replace(
                depth=FAR - length, end=origin + length
            )
        else:
            work = self._place(index, grid, problem.k)
            each, extra = ptx.unsigned_divmod(work.blocks, splits)
            first = split * each + ptx.minimum(split, extra)
            blocks, depth = each + Int32(split < extra), first * self._spec.block_depth
            work = work._replace(blocks=blocks, depth=depth, split=split)
        return work._replace(batch=batch), batch < problem.batches

    def _group(self, group: Value, total: Value) -> tuple[Value, Value]:
        """Its origin and length, inside the tensor whatever the offsets hold.

        One more takes the rest.
        """

        def origin(group: Value) -> Value:
            is_stored = (group >= 1) & (group <= self._problem.batches)
            stored = ptx.load(
                "global", self._offsets + Int64(group - 1) * 4, Int32, guard=is_stored
            )[0]
            return select(group <= self._problem.batches, ptx.clamp(stored, 0, total), total)

        first = origin(group)
        return first, ptx.maximum(origin(group + 1) - first, 0)

    def _seek(
        self, ticket: Value, count: Value, sizes_of: Callable[[Value], Problem]
    ) -> tuple[Work, Value]:
        def tickets_of(segment: Value) -> Value:
            rows, columns = self._grid(*sizes_of(segment)[:2])
            return rows * columns

        self._search.seek(ticket, count, tickets_of)
        segment = self._search.segment.get()
        m, n, k, _ = sizes_of(segment)
        work = self._place(ticket - self._search.first_ticket.get(), self._grid(m, n), k)
        return work._replace(batch=segment), segment < count

    def _grouped_rows(self, ticket: Value) -> tuple[Work, Value]:
        problem = self._problem
        work, exists = self._seek(
            ticket,
            problem.batches + 1,
            lambda group: problem._replace(m=self._group(group, problem.m)[1]),
        )
        origin, length = self._group(work.batch, problem.m)
        # The rest multiplies one block from past the end of K, which reads as zeros.
        is_rest = work.batch == problem.batches
        return work._replace(
            blocks=select(is_rest, 1, work.blocks),
            depth=select(is_rest, work.blocks * self._spec.block_depth, 0),
            row=origin + work.row,
            end=origin + length,
            split=Int32(is_rest),
        ), exists

    def _listed(self, ticket: Value, sizes_of: Callable[[Value], Problem]) -> tuple[Work, Value]:
        return self._seek(ticket, self._problem.batches, sizes_of)
