"""The lanes of `lanes.py` under a flat norm, which is over all of a token's heads.

    a CTA     | token | token | ...    whole warps each; it steps through its group
    a token   | head | head | ...      a thread keeps its head, and so its weights

A token's warps meet in shared memory, behind a barrier of the CTA.
"""

import operator
from collections.abc import Sequence

from ...specs.rope.kernels import VECTOR, Rope, RopeNormBackward
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, thread_index
from ..common.shared import Arena
from .lanes import TOKEN_SUMS_BYTES, Head, Lane


class TokenLane(Lane):
    def __init__(self, spec: Rope | RopeNormBackward) -> None:
        super().__init__(spec)
        problem, heads = spec.problem, self.group.heads
        self._warps = (heads * self.lanes + 31) >> 5
        self.slots = ptx.unsigned_divmod(problem.threads >> 5, self._warps)[0]
        slot, within = ptx.unsigned_divmod(thread_index(), 32 * self._warps)
        self.slot = ptx.uniform(slot)
        self._head = within >> problem.log_lanes
        self._has_head = (self._head < heads) & (self.slot < self.slots)
        self.weight_column = self._head * problem.width
        self.reads_weights = self.normalises & self._has_head
        # Rounds alternate between two buffers, as no warp can get two rounds ahead of another.
        self._memory = Arena(size=TOKEN_SUMS_BYTES).take(TOKEN_SUMS_BYTES)
        self._buffer = Var(Int32(0))

    def head_at(self, first: Value) -> Head:
        problem, token = self.spec.problem, first + self.slot
        exists = self._has_head & (token < problem.tokens)
        return Head(*ptx.unsigned_divmod(token, problem.positions), self._head, exists)

    @property
    def rows(self) -> Value:
        return self.spec.problem.tokens

    def mean_of_products(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        """Over the whole token."""
        total = ptx.tree_reduce(operator.add, list(map(operator.mul, left, right)))
        self._buffer.set(self._buffer.get() ^ (TOKEN_SUMS_BYTES // 2))
        entries, lane = self._memory + self._buffer.get(), ptx.lane_index()
        of_warp = ptx.lanes_reduce(operator.add, total, 32)
        ptx.store("shared", entries + 4 * (thread_index() >> 5), [of_warp], lane == 0)
        ptx.sync_threads()
        entry = entries + 4 * (self.slot * self._warps + (lane & 15))
        exists = (lane & 15 < self._warps) & (self.slot < self.slots)
        total = ptx.lanes_reduce(operator.add, ptx.load("shared", entry, Float32, 1, exists)[0], 16)
        return total * (self.spec.problem.inverse_width * ptx.reciprocal(Float32(self.group.heads)))

    def store_sums(self, sums: Sequence[Value]) -> None:
        """This thread's share of its weights' gradient."""
        width, row = self.spec.problem.width, self.cta * self.slots + self.slot
        start = ptx.advanced(self.group.sums, (row, 4 * self.group.heads * width))
        for first in range(0, len(sums), 4):
            column = self.columns[first // VECTOR]
            target = ptx.advanced(start, (self.weight_column + column, 4))
            exists, offset = self._has_head & (column < width), 4 * (first % VECTOR)
            ptx.store("global", target, sums[first : first + 4], exists, offset)
