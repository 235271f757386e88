"""What a consumer warp of the backward kernel does for one tile."""

from collections.abc import Callable
from functools import partial

from cutlass import Float32, Int32

from ...specs.attention import AttentionBackward, Problem
from ..common import ptx, wgmma
from ..common.control import Value, either, loop, select
from ..common.queue import WorkQueue
from ..common.shared import Tile
from ..common.sync import Cursor, Turns
from ..common.wgmma import Registers, by_columns, by_rows, row_of
from .delta import DeltaTensors
from .dropout import Dropout
from .loading import Stream
from .query_gradient import QueryGradient
from .schedule import Schedule
from .scores import Block, ScoreChange, Units
from .statistics import FoldedStatistics, LoadedStatistics
from .work import Work


class BackwardSteps:
    """Index 0 of `rows` and `columns` is the side's factor of S, and index 1 its factor of dP."""

    def __init__(
        self,
        spec: AttentionBackward,
        problem: Problem,
        schedule: Schedule,
        streams: tuple[list[Stream], list[Stream]],
        statistics: FoldedStatistics | LoadedStatistics | DeltaTensors,
        query_gradient: QueryGradient | None,
        members: Value,
        warp: Value,
    ) -> None:
        self.spec, self.tiling, self.problem, self.schedule = spec, spec.tiling, problem, schedule
        (self.rows, self.columns), self.statistics = streams, statistics
        self.query_gradient, self.members, self.warp = query_gradient, members, warp
        self.row_cursors = [Cursor(stream.ring) for stream in self.rows]
        self.column_cursors = [Cursor(stream.ring) for stream in self.columns]
        self.turns = Turns(warp >> 2, self.tiling.groups, self.tiling.turns > 0)
        self.scores = wgmma.accumulator(self.tiling.block)
        self.weight_gradients = wgmma.accumulator(self.tiling.block)
        self.packed_weights = Registers(self.tiling.block // 4, Int32(0))
        self.packed_gradients = Registers(self.tiling.block // 4, Int32(0))
        # dK or dQ, which is made of dS; and dV, which is made of P.
        self.gradient = wgmma.accumulator(spec.head_dim) if spec.gradients != "v" else None
        self.value_gradient = wgmma.accumulator(spec.value_dim) if "v" in spec.gradients else None
        self.sums = [total for total in (self.gradient, self.value_gradient) if total]
        # Where `scores` goes on to hold P itself, packing it can wait, which saves registers.
        self.packs_late = not (spec.softcap or spec.dropout or self.tiling.early_values)

    def sum_tile(self, queue: WorkQueue[Work], slot: Value) -> list[tuple[str, list[Value]]]:
        """The tile's gradients, by name, scaled and packed."""
        spec, work, width = self.spec, queue.read(slot), self.tiling.block
        if isinstance(self.statistics, DeltaTensors):
            self.row_statistics = self._compute_row_statistics(work, self.statistics)
        unmasked = list(
            map(ptx.uniform, self.schedule.band.unmasked_starts(work, self.warp, width))
        )
        for total in self.sums:
            total.fill(0.0)
        for cursor in self.row_cursors:
            cursor.wait_full()
        order, first_head = Work(*map(ptx.uniform, work[:4])), ptx.uniform(work.head) * self.members

        def block_at(start: Value, head: Value) -> Block:
            return Block(queue.read(slot), self.warp, start, width, head, spec.transposed)

        for index in loop(0, order.blocks):
            start = order.column(index)
            is_edge = (start < unmasked[0]) | (start > unmasked[1])
            for member in loop(0, self.members):
                is_last = (index == order.blocks - 1) & (member == self.members - 1)
                self._step(partial(block_at, start, first_head + member), is_edge, is_last)
        for cursor in self.row_cursors:
            cursor.advance()

        totals = {"k" if spec.transposed else "q": self.gradient, "v": self.value_gradient}
        scales = self.problem.scale, self.problem.keep_scale if spec.dropout else 1.0
        return [
            (name, ptx.pack([value * scale for value in total.get()], spec.dtype))
            for (name, total), scale in zip(totals.items(), scales, strict=True)
            if total
        ]

    def _compute_row_statistics(self, work: Work, tensors: DeltaTensors) -> list[list[Value]]:
        """The kernel for dQ runs first, and leaves delta for the others."""
        spec, place = self.spec, (work.batch, work.head)
        started = [
            tensors.start(
                spec.dtype, spec.value_dim, *place, work.row_origin + row, row < work.rows
            )
            for row in work.thread_rows(self.warp)
        ]
        lses, deltas = zip(*(finish() for finish in started), strict=True)
        by_row = list(map(Units(spec, self.problem).from_lse, lses)), deltas
        return [[values[row_of(i)] for i in range(len(self.scores))] for values in by_row]

    def _step(self, current_block: Callable[[], Block], is_edge: Value, is_last: Value) -> None:
        spec, block = self.spec, current_block()
        change, heads = ScoreChange(spec, self.problem, block), self.schedule.heads * self.members
        dropout = Dropout(self.problem, heads, block) if spec.dropout else None
        stages = [cursor.wait_full() for cursor in self.column_cursors]
        tiles = [
            stream.tile.stage(stage) for stream, stage in zip(self.columns, stages, strict=True)
        ]
        # Read now: once the products run, they leave shared memory no time for it.
        statistics = self.statistics
        references, deltas = (
            self.row_statistics
            if isinstance(statistics, DeltaTensors)
            else statistics.read(stages[0])
        )
        self._start_first_products(tiles, stages[0])

        wgmma.finish(self.scores, pending=len(self.rows) - 1)
        weigh = partial(self._compute_weights, change, dropout, references)
        either(is_edge, lambda: weigh(current_block()), lambda: weigh(None))
        if self.tiling.early_values:
            self._start_sum(self.value_gradient, self.packed_weights, tiles[1])
        if self.gradient:
            wgmma.finish(self.weight_gradients, pending=int(self.tiling.early_values))
            if not spec.transposed:
                self.column_cursors[1].release()
            self._compute_score_gradients(deltas)
        for cursor in self.row_cursors[1 if self.query_gradient else 0 :]:
            cursor.empty.arrive(is_last)

        self._last_products(tiles)
        for cursor in self.column_cursors[: 2 if spec.transposed else 1]:
            cursor.release()

    def _start_first_products(self, tiles: list[Tile], stage: Value) -> None:
        self.turns.wait()
        for index, (stream, cursor) in enumerate(zip(self.rows, self.row_cursors, strict=True)):
            rows = stream.tile.stage(cursor.stage).from_row(64 * (self.warp >> 2))
            result, folded = (self.scores, self.weight_gradients)[index], self.statistics
            plus = folded.operands(index, stage) if isinstance(folded, FoldedStatistics) else None
            operands = by_rows(rows), by_rows(tiles[index])
            wgmma.start_product(result, *operands, self.spec.dtype, accumulate=False, plus=plus)
        self.turns.hand_over()

    def _start_sum(self, total: Registers | None, left: Registers, right: Tile) -> None:
        if total:
            wgmma.start_product(total, left, by_columns(right), self.spec.dtype, accumulate=True)

    def _last_products(self, tiles: list[Tile]) -> None:
        one_pass, takes_turn = self.query_gradient, self.tiling.turns == 2
        if one_pass:
            one_pass.exchange(self.packed_gradients.get())
        if takes_turn:
            self.turns.wait()
        if one_pass:
            one_pass.start()
        if not self.tiling.early_values:
            self._start_sum(self.value_gradient, self.packed_weights, tiles[1])
        self._start_sum(self.gradient, self.packed_gradients, tiles[0])
        if takes_turn:
            self.turns.hand_over()
        if one_pass:
            one_pass.finish(pending=1 if self.tiling.early_values else 2)
            one_pass.key_stage.set(self.row_cursors[0].stage)
        wgmma.finish(*self.sums)

    def _compute_weights(
        self,
        change: ScoreChange,
        dropout: Dropout | None,
        references: list[Value],
        edge: Block | None,
    ) -> None:
        """Leave in `scores` what dP - delta is multiplied by, negated where it is dropped."""
        capped = change.cap(self.scores.get())
        if isinstance(self.statistics, FoldedStatistics):
            weights = list(map(self.statistics.weight, capped))
        else:
            weights = list(
                map(Units(self.spec, self.problem).weight, change.apply(capped), references)
            )
        if edge:
            weights = self.schedule.band.hide(weights, edge.work, self.warp, edge.start, 0.0)
        factors = list(weights)
        if self.spec.softcap:
            factors = [w * ptx.fma(t, -t, 1.0) for w, t in zip(weights, capped, strict=True)]
        for index, kept in enumerate(dropout.kept() if dropout else ()):
            weights[index] = select(kept, weights[index], 0.0)
            factors[index] = select(kept, factors[index], -factors[index])
        if self.value_gradient and not (self.packs_late and self.gradient):
            self.packed_weights.set(ptx.pack(weights, self.spec.dtype))
        self.scores.set(factors)

    def _compute_score_gradients(self, deltas: list[Value]) -> None:
        terms = zip(self.scores.get(), self.weight_gradients.get(), deltas, strict=True)
        if self.spec.dropout:
            scale = self.problem.keep_scale
            gradients = [
                ptx.fabs(f) * ptx.fma(dp, select(f > 0, scale, Float32(0)), -d)
                for f, dp, d in terms
            ]
        else:
            gradients = [factor * (dp - delta) for factor, dp, delta in terms]
        if self.value_gradient and self.packs_late:
            self.packed_weights.set(ptx.pack(self.scores.get(), self.spec.dtype))
            self.packed_weights.pin()
        self.packed_gradients.set(ptx.pack(gradients, self.spec.dtype))
        self.packed_gradients.pin()
