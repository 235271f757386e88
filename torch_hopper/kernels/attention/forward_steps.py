"""The main loop of a forward kernel: what one consumer warp does."""

import math
from dataclasses import replace
from typing import TypeVar

from ...specs.attention.kernels import Attention
from ...specs.base import ITEM_BYTES
from ..common import ptx, wgmma
from ..common.dsl import Int32, Value, Var, loop, repeat_while, select, when
from ..common.mma import Accumulator
from ..common.pipeline import PingPongBarrier, PipelineState
from ..common.queue import WorkQueue
from ..common.register_tiles import PerRow
from ..common.shared import Arena
from ..common.wgmma import Operand, Registers, by_columns, by_rows
from .composition import AttentionKernel
from .dropout import Dropout
from .loading import Buffers
from .score_changes.score_change import ScoreChanges
from .softmax import Keep, Normaliser, OnlineSoftmax
from .work import Block, Work

_Spec = TypeVar("_Spec", bound=Attention)


class ForwardContext(AttentionKernel[_Spec]):
    """What a kernel sets up for this loop."""

    arena: Arena
    queue: WorkQueue
    buffers: tuple[Buffers, Buffers, Buffers]
    """Of Q, K and V."""
    streamed: list[Buffers]

    def write(self, work: Work, warp: Value, output: list[Value], rows: list[Normaliser]) -> None:
        """A finished tile."""
        raise NotImplementedError


class ForwardSteps:
    def __init__(self, kernel: ForwardContext, warp: Value) -> None:
        self.kernel, self.spec, self.tiling, self.warp = kernel, kernel.spec, kernel.tiling, warp
        self.queue, (self.q, self.k, self.v) = kernel.queue, kernel.buffers
        self.q_state, self.k_state, self.v_state = (
            PipelineState(b.pipeline) for b in kernel.buffers
        )
        self.streamed = [PipelineState(stream.pipeline) for stream in kernel.streamed]
        self.opened, self.finished = (PipelineState(self.queue.pipeline) for _ in range(2))
        self.turns = PingPongBarrier(warp >> 2, self.tiling.warpgroups, self.tiling.turns > 0)
        self.scores = Accumulator(self.tiling.block)
        self.products: Registers = self.scores
        self.output = Accumulator(self.spec.value_dim)
        self.probabilities = Registers(
            self.tiling.block * ITEM_BYTES[self.spec.value_dtype] // 8, Int32(0)
        )
        self.softmax, self.walk = OnlineSoftmax(self.spec.value_dtype), kernel.iterator.walk()
        self.slot, self.blocks = Var(Int32(0)), Var(Int32(0))
        self.scale = ptx.uniform(self.spec.scale)  # or each step would wait for its load
        self.unmasked = Registers(2, Int32(0))

    def run(self) -> None:
        self.open_tile()
        self.step(opens=True, closes=False)
        with repeat_while(lambda: self.blocks.get() > 0):
            for _ in loop(1, self.blocks.get()):
                self.step(opens=False, closes=False)
            if self.tiling.row_stages > 1:
                self.q_state.release()
            self.open_tile()
            self.step(opens=True, closes=True)

    def open_tile(self) -> None:
        """Take the next tile. After the last one, a step runs on stale data, to no effect."""
        self.slot.set(self.opened.wait_full())
        self.opened.advance()
        work = self.queue.read(self.slot.get())
        self.blocks.set(ptx.uniform(work.blocks))
        self.walk.open(work)
        starts = self.kernel.mask.unmasked_starts(work, self.warp, self.tiling.block)
        if starts:
            self.unmasked.set(list(map(ptx.uniform, starts)))
        with when(self.blocks.get() > 0):
            for state in (self.q_state, self.k_state, *self.streamed):
                state.wait_full()

    def current_block(self) -> Block:
        work = self.queue.read(self.slot.get())
        block = Block(work, self.warp, self.walk.column.get(), self.tiling.block, work.head)
        for stream, state in zip(self.kernel.streamed, self.streamed, strict=True):
            block = replace(block, streamed=stream.tile.stage(state.stage))
        return block

    def step(self, *, opens: bool, closes: bool) -> None:
        """One block of keys. It `opens` a tile, and `closes` the previous one if there is one."""
        has_previous, block = closes or not opens, self.current_block()
        changes = ScoreChanges(self.spec.score_changes, self.open_scale())
        changes.open(block)
        self.kernel.mask.open(block, lambda: self.walk.is_edge(block.start, self.unmasked.get()))
        self.softmax.scale, keep = changes.scale, self.keeper(block)
        for state in () if opens else (self.k_state, *self.streamed):
            state.wait_full()
        self.turns.wait()
        self.start_scores()
        if has_previous:
            values = self.values(self.v_state.wait_full())
            wgmma.start_mma(
                self.output, self.probabilities, values, self.spec.value_dtype, accumulate=True
            )
        self.turns.hand_over()

        self.finish_scores(pending=int(has_previous))
        self.k_state.release()
        if self.tiling.row_stages == 1:
            with when(self.walk.is_last(block.work)):
                self.q_state.release()
        self.scores.set(changes.apply(self.scores.get()))
        for state in self.streamed:
            ptx.finish_shared_accesses()
            state.release()
        previous_rows = self.softmax.state()
        is_edge = self.walk.is_edge(block.start, self.unmasked.get())
        if opens:
            self.mask_edge(is_edge)
            self.softmax.restart(self.scores)
        else:
            # Each jump over rare code costs a step about 1%, so these two share one.
            with when(is_edge | self.softmax.is_wary):
                self.mask_edge(is_edge)
                self.softmax.look_ahead(self.scores.get(), self.rescale_early)

        if has_previous:
            wgmma.finish(self.output, self.probabilities)
            self.v_state.release()
        if opens:
            self.softmax.add_first(self.scores.get(), keep)
        else:
            self.softmax.add(self.scores.get(), keep, self.rescale)
            self.end_block()
        if closes:
            self.close_tile(previous_rows)
        self.walk.advance()

    def keeper(self, block: Block) -> Keep:
        """Create it before waiting for the MMA: it starts the load of the seed."""
        part, heads = self.spec.dropout, self.spec.problem.heads
        unused = [Dropout(part, heads, block)] if part else []

        def keep(probabilities: list[Value]) -> None:
            if part:
                # A second call draws the mask again, as there are no registers to hold it.
                dropout = unused.pop() if unused else Dropout(part, heads, block)
                pairs = zip(dropout.kept(), probabilities, strict=True)
                probabilities = [select(kept, probability, 0.0) for kept, probability in pairs]
            self.probabilities.set(self.packed(probabilities))

        return keep

    def start_scores(self) -> None:
        tile = self.q.tile.stage(self.q_state.stage).from_row(64 * (self.warp >> 2))
        keys = by_rows(self.k.tile.stage(self.k_state.stage))
        keys = replace(keys, used=self.spec.head_dim * ITEM_BYTES[self.spec.dtype] // 2)
        wgmma.start_mma(self.products, by_rows(tile), keys, self.spec.dtype, accumulate=False)

    def rescale_early(self, factors: list[Value]) -> None:
        wgmma.finish(self.output, self.probabilities)
        self.rescale(factors)

    def mask_edge(self, is_edge: Value) -> None:
        with when(is_edge):
            block, scores = self.current_block(), self.edge_scores()
            self.scores.set(self.kernel.mask.hide(scores, block, -math.inf))

    def close_tile(self, rows: list[tuple[Value, Value]]) -> None:
        work = self.queue.read(self.finished.stage)
        scale = ScoreChanges(self.spec.score_changes, self.scale_of(work)).scale
        normalisers = [self.softmax.normaliser(row, scale) for row in rows]
        self.kernel.write(work, self.warp, self.output.get(), normalisers)
        self.finished.release()
        self.output.fill(0.0)

    # What the forms for 8 bits do otherwise.

    def finish_scores(self, pending: int) -> None:
        """From the `products` of the MMA."""
        wgmma.finish(self.scores, pending=pending)

    def scale_of(self, work: Work) -> Value:
        return self.spec.scale

    def open_scale(self) -> Value:
        """`scale_of` the open tile."""
        return self.scale

    def edge_scores(self) -> list[Value]:
        return self.scores.get()

    def values(self, stage: Value) -> Operand:
        return by_columns(self.v.tile.stage(stage))

    def packed(self, probabilities: list[Value]) -> list[Value]:
        return ptx.pack(probabilities, self.spec.value_dtype)

    def rescale(self, factors: list[Value]) -> None:
        self.output.set(self.output.tile * PerRow(factors))

    def end_block(self) -> None:
        """After each but a tile's first, while no MMA of this warp runs."""
