"""What a mask can do."""

from collections.abc import Callable, Sequence

from ....specs.attention.kernels import Tiling
from ...common.dsl import Int32, Value, select
from ...common.wgmma import row_of
from ..work import Block, Work


class Mask:
    def aligned(self, work: Work) -> Work:
        """With its `shift`."""
        return work

    def block_range(self, work: Work, tile_rows: int, block: int) -> tuple[Value, Value]:
        """The first column and the number of the blocks that hold all that a tile sees."""
        raise NotImplementedError

    def narrowed(
        self, work: Work, first: Value, blocks: Value, tiling: Tiling
    ) -> tuple[Work, Value, Value]:
        """In the scheduler's warp: a range of blocks, without those at its ends that are hidden."""
        return work, first, blocks

    def unmasked_starts(self, work: Work, warp: Value, block: int) -> tuple[Value, ...]:
        """The first and last start of a block of which this warp sees everything, if it knows."""
        return ()

    def open(self, block: Block, is_edge: Callable[[], Value]) -> None:
        """Before waiting for the block's MMA. It starts the loads that `hide` needs."""

    def look_up(self, block: Block) -> None:
        """`open` outside a main loop, for any 16 aligned rows."""

    def hide(self, values: Sequence[Value], block: Block, hidden: float) -> list[Value]:
        """Replace by `hidden` those of a block's scores that are not visible."""
        raise NotImplementedError


def hide_by_bits(
    values: Sequence[Value], visible: Sequence[Sequence[Value]], hidden: float
) -> list[Value]:
    """`visible` holds words for each of the thread's rows, with a bit for each of its columns."""
    masked = list(values)
    for index in sorted(range(len(values)), key=row_of):
        word, bit = divmod(2 * (index >> 2) + (index & 1), 32)
        is_visible = (visible[row_of(index)][word] & (Int32(1) << bit)) != 0
        masked[index] = select(is_visible, values[index], hidden)
    return masked
