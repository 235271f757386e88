"""The backward's main loop for heads so wide that a gradient takes two warpgroups' registers.

Both have the same 64 rows, and half of the gradient's columns each. One computes S and the other
dP, and each warp swaps its result with its twin through shared memory. Both then find dS. For dV,
which needs no dP, both compute S.
"""

from collections.abc import Callable
from dataclasses import replace

from ..common import ptx, wgmma
from ..common.dsl import Float32, Value, select
from ..common.mma import Accumulator, PackedTile
from ..common.register_tiles import RegisterTile, where
from ..common.shared import Tile
from .backward_steps import BackwardContext, BackwardSteps
from .score_changes.score_change import ScoreChanges
from .statistics import meet_twin


class WideSteps(BackwardSteps):
    def __init__(self, kernel: BackwardContext, warp: Value) -> None:
        super().__init__(kernel, None, warp & 3)
        self._half = warp >> 2

    def start_first_mmas(self, tiles: list[Tile], stage: Value) -> None:
        rows = [stream.tile for stream in self.kernel.rows]
        operands = (
            replace(side[0], address=select(self._half == 0, side[0].address, side[-1].address))
            for side in (rows, tiles[: len(rows)])
        )
        left, right = map(self.matrix, operands)
        self.scores.start(left, right.T, accumulate=False)

    def finish_scores(self) -> None:
        wgmma.finish(self.scores)
        if not self.gradient:
            return
        computed, stage = self.scores.get(), self.column_states[0].stage
        # A warp can be at most one step ahead of its twin, so two stages are enough.
        first = self.kernel.mailboxes + stage * (1024 * len(computed)) + 16 * ptx.lane_index()
        mine, twins = (first + 512 * (4 * h + self.warp) for h in (self._half, 1 - self._half))
        quads = range(0, len(computed), 4)
        for index in quads:
            ptx.store("shared", mine, computed[index : index + 4], offset=1024 * index)
        meet_twin(self.warp)
        other = [x for i in quads for x in ptx.load("shared", twins, Float32, 4, offset=1024 * i)]
        pair = RegisterTile(computed), RegisterTile(other)
        self.scores.set(where(self._half == 0, *pair))
        self.grad_probabilities.set(where(self._half == 0, *pair[::-1]))

    def learner(self, changes: ScoreChanges) -> Callable[[list[Value]], list[Value]]:
        scores = self.scores.get()
        return lambda gradients: changes.backward(scores, gradients, self._half == 0)

    def accumulate(self, total: Accumulator | None, left: PackedTile, right: Tile) -> None:
        half = Tile(right.address + self._half * (right.size // 2), right.rows, right.columns // 2)
        super().accumulate(total, left, half)
