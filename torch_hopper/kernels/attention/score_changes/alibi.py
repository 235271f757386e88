"""Subtracts a head's slope times the distance between query and key."""

from collections.abc import Sequence

from ....specs import attention_parts
from ...common import ptx
from ...common.dsl import Float32, Value, maximum
from ...common.wgmma import column_of, row_of
from ..work import Block
from .score_change import ScoreChange


class Alibi(ScoreChange[attention_parts.Alibi]):
    def open(self, block: Block) -> None:
        index = maximum(block.work.sequence, 0) * self.part.sequence_stride + block.query_head
        self._slope = ptx.load("global", ptx.advanced(self.part.slopes, (index, 4)), Float32)[0]
        self._block = block

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        block = self._block
        distances = [
            Float32(row + block.work.shift - block.thread_column) for row in block.thread_rows
        ]
        return [
            ptx.fma(ptx.fabs(distances[row_of(i)] - column_of(i)), -self._slope, score * self.scale)
            for i, score in enumerate(scores)
        ]
