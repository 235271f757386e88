"""The dropout mask: Philox 2x32 with 7 rounds, counted by position.

Philox is from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (SC 2011).

One draw gives 16 bits each to queries {i, i + 8} and keys {j, j + 8}. A thread holds all four
scores whether rows are queries or keys, so neither direction exchanges or wastes bits.
`reference/dropout.py` computes the same mask.
"""

from collections.abc import Iterator

from ...specs.attention import parts
from ..common import ptx
from ..common.dsl import Int32, Int64, Uint32, Value
from ..common.philox import philox
from .work import Block


class Dropout:
    def __init__(self, part: parts.Dropout, query_heads: Value, block: Block) -> None:
        self._block, self._threshold = block, Uint32(part.threshold << 16)
        self._stream = block.work.sequence * query_heads + block.query_head
        self._seed = [ptx.load("global", part.seed + Int64(i), Int32)[0] for i in (0, 4)]

    def kept(self) -> Iterator[Value]:
        """For each of this thread's scores in turn, whether it is kept."""
        block, order = self._block, -1 if self._block.transposed else 1
        key, salt = philox(self._stream, self._seed[1], self._seed[0])
        row = block.thread_rows[0]
        for group in range(0, block.width, 16):
            draws = []
            for column in (group, group + 1):
                query, key_position = (row, block.thread_column + column)[::order]
                draws.append(philox(query, key_position + salt, key))
            for index in range(8):
                word, half = (index >> 1 & 1, index >> 2)[::order]
                bits = draws[index & 1][word]
                yield Uint32(bits if half else bits << 16) >= self._threshold
