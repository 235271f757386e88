"""The main loop of the backward kernel: what one consumer warp does for one tile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..common import ptx, wgmma
from ..common.dsl import Float32, Int32, Value, either, loop, select, when
from ..common.pipeline import PingPongBarrier, PipelineState
from ..common.shared import Tile
from ..common.wgmma import Registers, by_columns, by_rows
from .dropout import Dropout
from .query_gradient import QueryGradient
from .score_changes.score_change import ScoreChanges
from .work import Block, Work

if TYPE_CHECKING:
    from .backward import Backward


class BackwardSteps:
    """Index 0 of the kernel's rows and columns is that side's factor of S, and index 1 of dP."""

    def __init__(
        self, kernel: "Backward", query_gradient: QueryGradient | None, warp: Value
    ) -> None:
        self.kernel, self.query_gradient, self.warp = kernel, query_gradient, warp
        spec, tiling = self.spec, self.tiling = kernel.spec, kernel.tiling
        self.row_states = [PipelineState(stream.pipeline) for stream in kernel.rows]
        self.column_states = [PipelineState(stream.pipeline) for stream in kernel.columns]
        self.streamed = [PipelineState(stream.pipeline) for stream in kernel.streamed]
        self.turns = PingPongBarrier(warp >> 2, tiling.warpgroups, tiling.turns > 0)
        self.scores, self.grad_probabilities = (wgmma.accumulator(tiling.block) for _ in range(2))
        self.packed_probabilities = Registers(tiling.block // 4, Int32(0))
        self.packed_grad_scores = Registers(tiling.block // 4, Int32(0))
        # dK or dQ, which is made of dS; and dV, which is made of P.
        keys, values = (dim // tiling.twins for dim in (spec.head_dim, spec.value_dim))
        self.gradient = wgmma.accumulator(keys) if spec.gradients != "v" else None
        self.value_gradient = wgmma.accumulator(values) if "v" in spec.gradients else None
        self.accumulators = [total for total in (self.gradient, self.value_gradient) if total]
        # Where `scores` goes on to hold P itself, packing it can wait, which saves registers.
        self.packs_late = not (spec.has_derivative or spec.dropout or tiling.early_values)

    def run_tile(self, slot: Value) -> list[list[Value]]:
        """The tile's gradients, scaled and packed."""
        kernel, spec, width = self.kernel, self.spec, self.tiling.block
        work, members = kernel.queue.read(slot), kernel.members
        kernel.statistics.open_tile(work, self.warp)
        unmasked = list(map(ptx.uniform, kernel.mask.unmasked_starts(work, self.warp, width)))
        for total in self.accumulators:
            total.fill(0.0)
        for state in self.row_states:
            state.wait_full()
        order, first_head = Work(*map(ptx.uniform, work[:4])), ptx.uniform(work.head) * members

        def block_at(start: Value, head: Value) -> Block:
            return Block(kernel.queue.read(slot), self.warp, start, width, head, spec.transposed)

        for index, start, is_edge in kernel.iterator.visits(order, unmasked):
            for member in loop(0, members):
                is_last = (index == order.blocks - 1) & (member == members - 1)
                self._step(partial(block_at, start, first_head + member), is_edge, is_last)
        for state in self.row_states:
            state.advance()

        scales = spec.scale, spec.dropout.keep_scale if spec.dropout else 1.0
        return [
            ptx.pack([value * scale for value in total.get()], spec.dtype)
            for total, scale in zip((self.gradient, self.value_gradient), scales, strict=True)
            if total
        ]

    def _step(self, current_block: Callable[[], Block], is_edge: Value, is_last: Value) -> None:
        kernel, spec, block = self.kernel, self.spec, current_block()
        changes = ScoreChanges(spec.score_changes, spec.scale)
        for stream, state in zip(kernel.streamed, self.streamed, strict=True):
            block = replace(block, streamed=stream.tile.stage(state.wait_full()))
        changes.open(block)
        kernel.mask.open(block, lambda: is_edge)
        dropout = Dropout(spec.dropout, spec.problem.heads, block) if spec.dropout else None
        stages = [state.wait_full() for state in self.column_states]
        tiles = [s.tile.stage(stage) for s, stage in zip(kernel.columns, stages, strict=True)]
        # Read now: once the MMAs run, they leave shared memory no time for it.
        offsets, deltas, has_coarse = kernel.statistics.read(stages[0])
        self.start_first_mmas(tiles, stages[0])

        self.finish_scores()
        compute = partial(self._compute_probabilities, changes, dropout, offsets)
        learn = self.learner(changes) if spec.learns else list

        def usual(scores: Callable[[], list[Value]]) -> None:
            either(is_edge, lambda: compute(scores(), current_block()), lambda: compute(scores()))

        def changed() -> list[Value]:
            return changes.apply(self.scores.get())

        def corrected(scores: list[Value]) -> list[Value]:
            return kernel.statistics.corrected(scores, current_block(), self._power_scale(changes))

        if spec.has_derivative:  # which needs the scores as they were, so nothing changes in place
            either(
                has_coarse,
                lambda: compute(corrected(changed()), current_block()),
                lambda: usual(changed),
            )
        else:
            self.scores.set(changed())

            def rare() -> None:
                with when(has_coarse):
                    self.scores.set(corrected(self.scores.get()))
                compute(self.scores.get(), current_block())

            either(is_edge | has_coarse, rare, lambda: compute(self.scores.get()))
        for state in self.streamed:
            ptx.finish_shared_accesses()
            state.release()
        if self.tiling.early_values:
            self.accumulate(self.value_gradient, self.packed_probabilities, tiles[1])
        if self.gradient:
            wgmma.finish(self.grad_probabilities, pending=int(self.tiling.early_values))
            if not spec.transposed:
                self.column_states[1].release()
            self._compute_grad_scores(deltas, learn)
        for state in self.row_states[-len(kernel.released_rows) :]:
            state.empty.arrive(is_last)

        self._last_mmas(tiles)
        for state in self.column_states[: 2 if spec.transposed else 1]:
            state.release()

    def _power_scale(self, changes: ScoreChanges) -> Value:
        spec = self.spec
        return spec.power_scale if changes.scale is spec.scale else changes.scale * ptx.LOG2_E

    def start_first_mmas(self, tiles: list[Tile], stage: Value) -> None:
        self.turns.wait()
        for index, (stream, state) in enumerate(
            zip(self.kernel.rows, self.row_states, strict=True)
        ):
            rows = stream.tile.stage(state.stage).from_row(64 * (self.warp >> 2))
            result = (self.scores, self.grad_probabilities)[index]
            operands, plus = (
                (by_rows(rows), by_rows(tiles[index])),
                self.kernel.statistics.operands(index, stage),
            )
            wgmma.start_mma(result, *operands, self.spec.dtype, accumulate=False, plus=plus)
        self.turns.hand_over()

    def finish_scores(self) -> None:
        wgmma.finish(self.scores, pending=len(self.kernel.rows) - 1)

    def learner(self, changes: ScoreChanges) -> Callable[[list[Value]], list[Value]]:
        """While the scores are still as the MMA left them."""
        return partial(changes.backward, self.scores.get())

    def accumulate(self, total: Registers | None, left: Registers, right: Tile) -> None:
        if total:
            wgmma.start_mma(total, left, by_columns(right), self.spec.dtype, accumulate=True)

    def _last_mmas(self, tiles: list[Tile]) -> None:
        one_pass, takes_turn = self.query_gradient, self.tiling.turns == 2
        if one_pass:
            one_pass.exchange(self.packed_grad_scores.get())
        if takes_turn:
            self.turns.wait()
        if one_pass:
            one_pass.start()
        if not self.tiling.early_values:
            self.accumulate(self.value_gradient, self.packed_probabilities, tiles[1])
        self.accumulate(self.gradient, self.packed_grad_scores, tiles[0])
        if takes_turn:
            self.turns.hand_over()
        if one_pass:
            one_pass.finish(pending=1 if self.tiling.early_values else 2)
            one_pass.key_stage.set(self.row_states[0].stage)
        wgmma.finish(*self.accumulators)

    def _compute_probabilities(
        self,
        changes: ScoreChanges,
        dropout: Dropout | None,
        offsets: list[Value],
        scores: list[Value],
        edge: Block | None = None,
    ) -> None:
        """Leave in `scores` what dP - delta is multiplied by, negated where it is dropped."""
        factor = self._power_scale(changes)
        if self.spec.folds_statistics:
            powers = (score * factor for score in scores)
        else:
            powers = (
                ptx.fma(s, factor, -offset) for s, offset in zip(scores, offsets, strict=True)
            )
        probabilities = list(map(ptx.exp2, powers))
        if edge:
            probabilities = self.kernel.mask.hide(probabilities, edge, 0.0)
        factors = list(probabilities) if self.spec.learns else changes.chain(probabilities)
        for index, kept in enumerate(dropout.kept() if dropout else ()):
            probabilities[index] = select(kept, probabilities[index], 0.0)
            factors[index] = select(kept, factors[index], -factors[index])
        if self.value_gradient and not (self.packs_late and self.gradient):
            self.packed_probabilities.set(ptx.pack(probabilities, self.spec.dtype))
        self.scores.set(factors)

    def _compute_grad_scores(
        self, deltas: list[Value], learn: Callable[[list[Value]], list[Value]]
    ) -> None:
        terms = zip(self.scores.get(), self.grad_probabilities.get(), deltas, strict=True)
        if self.spec.dropout:
            scale = self.spec.dropout.keep_scale
            gradients = [
                ptx.fabs(f) * ptx.fma(dp, select(f > 0, scale, Float32(0)), -d)
                for f, dp, d in terms
            ]
        else:
            gradients = [factor * (dp - delta) for factor, dp, delta in terms]
        if self.value_gradient and self.packs_late:
            self.packed_probabilities.set(ptx.pack(self.scores.get(), self.spec.dtype))
            self.packed_probabilities.pin()
        self.packed_grad_scores.set(ptx.pack(learn(gradients), self.spec.dtype))
        self.packed_grad_scores.pin()
