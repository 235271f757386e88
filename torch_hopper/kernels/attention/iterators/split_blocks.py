"""One of several runs into which a tile's blocks are divided."""

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Int32, Value, minimum
from ..work import Work
from .consecutive_blocks import ConsecutiveBlocks


class SplitBlocks(ConsecutiveBlocks):
    part: parts.SplitBlocks

    def block_range(self, work: Work) -> tuple[Value, Value]:
        first, blocks = super().block_range(work)
        each, extra = ptx.unsigned_divmod(blocks, self.part.splits)
        before = work.split * each + minimum(work.split, extra)
        return first + before * self.tiling.block, each + Int32(work.split < extra)
