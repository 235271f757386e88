"""The main loop of the backward kernel: what one consumer warp does for one tile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...specs.attention.kernels import AttentionBackward
from ..common import ptx, wgmma
from ..common.dsl import Float32, Value, either, loop, select, when
from ..common.mma import Accumulator, PackedTile, SharedMatrix
from ..common.pipeline import PingPongBarrier, PipelineState
from ..common.queue import WorkQueue
from ..common.register_tiles import Fragment, RegisterTile, elementwise
from ..common.shared import Tile
from .composition import AttentionKernel
from .dropout import Dropout
from .loading import Buffers, Stream
from .query_gradient import QueryGradient
from .score_changes.score_change import ScoreChanges
from .statistics import Statistics
from .work import Block, Work


class BackwardContext(AttentionKernel[AttentionBackward]):
    """What the kernel sets up for this loop."""

    queue: WorkQueue
    rows: list[Stream]
    released_rows: list[Stream]
    columns: list[Stream]
    streamed: list[Buffers]
    statistics: Statistics
    members: Value
    mailboxes: Value
    """Where the twins of `wide_steps.py` swap their results."""


class BackwardSteps:
    """Index 0 of the kernel's rows and columns is that side's factor of S, and index 1 of dP."""

    def __init__(
        self, kernel: BackwardContext, query_gradient: QueryGradient | None, warp: Value
    ) -> None:
        self.kernel, self.query_gradient, self.warp = kernel, query_gradient, warp
        spec, tiling = self.spec, self.tiling = kernel.spec, kernel.tiling
        self.row_states = [PipelineState(stream.pipeline) for stream in kernel.rows]
        self.column_states = [PipelineState(stream.pipeline) for stream in kernel.columns]
        self.streamed = [PipelineState(stream.pipeline) for stream in kernel.streamed]
        self.turns = PingPongBarrier(warp >> 2, tiling.warpgroups, tiling.turns > 0)
        self.scores, self.grad_probabilities = (Accumulator(tiling.block) for _ in range(2))
        self.packed_probabilities = PackedTile(tiling.block, spec.dtype)
        self.packed_grad_scores = PackedTile(tiling.block, spec.dtype)
        # dK or dQ, which is made of dS; and dV, which is made of P.
        keys, values = (dim // tiling.twins for dim in (spec.head_dim, spec.value_dim))
        self.gradient = Accumulator(keys) if spec.gradients != "v" else None
        self.value_gradient = Accumulator(values) if "v" in spec.gradients else None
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
            (total.tile * scale).packed(spec.dtype)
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

        def usual(scores: Callable[[], RegisterTile]) -> None:
            either(
                self._agreed(is_edge),
                lambda: compute(scores(), current_block()),
                lambda: compute(scores()),
            )

        def changed() -> RegisterTile:
            return RegisterTile(changes.apply(self.scores.get()))

        def corrected(scores: RegisterTile) -> RegisterTile:
            return kernel.statistics.corrected(scores, current_block(), self._power_scale(changes))

        if spec.has_derivative:  # which needs the scores as they were, so nothing changes in place
            either(
                self._agreed(has_coarse),
                lambda: compute(corrected(changed()), current_block()),
                lambda: usual(changed),
            )
        else:
            self.scores.set(changed())

            def rare() -> None:
                with when(has_coarse):
                    self.scores.set(corrected(self.scores.tile))
                compute(self.scores.tile, current_block())

            either(self._agreed(is_edge | has_coarse), rare, lambda: compute(self.scores.tile))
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

    def _agreed(self, condition: Value) -> Value:
        """A padding mask shuffles behind this condition. Unless a vote shows the compiler that all
        lanes agree on it, the main loop loses its uniform registers."""
        shuffles = self.spec.padding and not self.spec.transposed
        return ptx.any_lane(condition) if shuffles else condition

    def _power_scale(self, changes: ScoreChanges) -> Value:
        spec = self.spec
        return spec.power_scale if changes.scale is spec.scale else changes.scale * ptx.LOG2_E

    def matrix(self, tile: Tile) -> SharedMatrix:
        return SharedMatrix(tile, self.spec.dtype)

    def start_first_mmas(self, tiles: list[Tile], stage: Value) -> None:
        self.turns.wait()
        for index, (stream, state) in enumerate(
            zip(self.kernel.rows, self.row_states, strict=True)
        ):
            rows = stream.tile.stage(state.stage).from_row(64 * (self.warp >> 2))
            result = (self.scores, self.grad_probabilities)[index]
            plus = self.kernel.statistics.operands(index, stage)
            result.start(
                self.matrix(rows), self.matrix(tiles[index]).T, accumulate=False, plus=plus
            )
        self.turns.hand_over()

    def finish_scores(self) -> None:
        wgmma.finish(self.scores, pending=len(self.kernel.rows) - 1)

    def learner(self, changes: ScoreChanges) -> Callable[[list[Value]], list[Value]]:
        """While the scores are still as the MMA left them."""
        return partial(changes.backward, self.scores.get())

    def accumulate(self, total: Accumulator | None, left: PackedTile, right: Tile) -> None:
        if total:
            total.start(left, self.matrix(right), accumulate=True)

    def _last_mmas(self, tiles: list[Tile]) -> None:
        one_pass, takes_turn = self.query_gradient, self.tiling.turns == 2
        if one_pass:
            one_pass.exchange(self.packed_grad_scores)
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
        offsets: Fragment | float,
        scores: RegisterTile,
        edge: Block | None = None,
    ) -> None:
        """Leave in `scores` what dP - delta is multiplied by, negated where it is dropped."""
        factor, is_folded = self._power_scale(changes), self.spec.folds_statistics

        def probability(score: Value, offset: Value) -> Value:
            return ptx.exp2(score * factor if is_folded else ptx.fma(score, factor, -offset))

        probabilities = elementwise(probability, scores, offsets).values
        if edge:
            probabilities = self.kernel.mask.hide(probabilities, edge, 0.0)
        factors = list(probabilities) if self.spec.learns else changes.chain(probabilities)
        for index, kept in enumerate(dropout.kept() if dropout else ()):
            probabilities[index] = select(kept, probabilities[index], 0.0)
            factors[index] = select(kept, factors[index], -factors[index])
        if self.value_gradient and not (self.packs_late and self.gradient):
            self.packed_probabilities.pack(RegisterTile(probabilities))
        self.scores.set(factors)

    def _compute_grad_scores(
        self, deltas: Fragment | float, learn: Callable[[list[Value]], list[Value]]
    ) -> None:
        dropout = self.spec.dropout

        def grad_score(p: Value, grad_p: Value, delta: Value) -> Value:
            if not dropout:
                return p * (grad_p - delta)
            return ptx.fabs(p) * ptx.fma(
                grad_p, select(p > 0, dropout.keep_scale, Float32(0)), -delta
            )

        gradients = elementwise(grad_score, self.scores.tile, self.grad_probabilities.tile, deltas)
        if self.value_gradient and self.packs_late:
            self.packed_probabilities.pack(self.scores.tile)
            self.packed_probabilities.pin()
        self.packed_grad_scores.pack(RegisterTile(learn(gradients.values)))
        self.packed_grad_scores.pin()
