"""Subtracts a head's slope times the distance between query and key."""

from collections.abc import Sequence

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Float32, Value, maximum
from ...common.wgmma import column_of, row_of
from ..work import Block
from .score_change import ScoreChange


class Alibi(ScoreChange[parts.Alibi]):
    def rows(self, block: Block) -> tuple[list[Value], list[Value]]:
        """The positions of the thread's rows, and their query heads: one for both, or one each."""
        return block.thread_rows, [block.query_head]

    def open(self, block: Block) -> None:
        first = maximum(block.work.sequence, 0) * self.part.sequence_stride
        self._block, (self._positions, heads) = block, self.rows(block)
        addresses = (ptx.advanced(self.part.slopes, (first + head, 4)) for head in heads)
        self._slopes = [ptx.load("global", address, Float32)[0] for address in addresses]

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        block, slopes = self._block, (self._slopes[0], self._slopes[-1])
        distances = [
            Float32(row + block.work.shift - block.thread_column) for row in self._positions
        ]
        return [
            ptx.fma(
                ptx.fabs(distances[row_of(i)] - column_of(i)),
                -slopes[row_of(i)],
                score * self.scale,
            )
            for i, score in enumerate(scores)
        ]
