"""All blocks from the first that the mask shows a tile to the last."""

from collections.abc import Iterator

from ...common import ptx
from ...common.dsl import Int32, Value, Var, loop, maximum, select
from ..work import Work
from .block_iterator import BlockIterator, Walk


class ConsecutiveBlocks(BlockIterator):
    def block_range(self, work: Work) -> tuple[Value, Value]:
        """The first column, and the number of blocks."""
        return self.mask.block_range(work, self.tiling.rows, self.tiling.block)

    def plan(self, work: Work, descends: Value = False, rotates: Value = None) -> Work:
        """Tiles that rotate are at the same columns at the same time."""
        work, first, blocks = self.mask.narrowed(work, *self.block_range(work), self.tiling)
        block = self.tiling.block
        first, count = select(descends, first + (blocks - 1) * block, first), maximum(blocks, 1)
        if rotates is not None:
            behind = ptx.unsigned_divmod(ptx.unsigned_divmod(first, block)[0], count)[1]
            work = work._replace(rotation=select(rotates & (behind != 0), count - behind, 0))
        # A tile that sees nothing visits one block past the end, which reads as zeros.
        return work._replace(
            blocks=count,
            first_column=select(blocks > 0, first, work.columns),
            column_step=select(descends, -block, block),
        )

    def column(self, work: Work, index: Value) -> Value:
        index += work.rotation
        index -= select(index >= work.blocks, work.blocks, 0)
        return work.first_column + index * work.column_step

    def visits(self, work: Work, unmasked: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
        for index in loop(0, work.blocks):
            start = self.column(work, index)
            yield index, start, _is_edge(start, unmasked)

    def walk(self) -> Walk:
        return _Walk()


def _is_edge(start: Value, unmasked: list[Value]) -> Value:
    return (start < unmasked[0]) | (start > unmasked[1])


class _Walk(Walk):
    """`column` of one index after the other, by one addition, for tiles that do not rotate."""

    def __init__(self) -> None:
        self.column, self._step = Var(Int32(0)), Var(Int32(0))

    def open(self, work: Work) -> None:
        self.column.set(ptx.uniform(work.first_column))
        self._step.set(ptx.uniform(work.column_step))

    def is_edge(self, start: Value, unmasked: list[Value]) -> Value:
        return _is_edge(start, unmasked)

    def is_last(self, work: Work) -> Value:
        return self.column.get() == work.first_column + (work.blocks - 1) * work.column_step

    def advance(self) -> None:
        self.column.add(self._step.get())
