"""The blocks of the cells that a mask lists for a tile.

A tile's `column_step` holds its line of the lists, and its `rotation` the first entry. Consumers
load each further entry one step ahead.
"""

from collections.abc import Iterator

from ....specs.attention.parts import CELL, PARTIAL
from ...common import ptx
from ...common.dsl import Int32, Value, Var, loop, maximum
from ..masks.bit_mask import BitMask
from ..work import Work
from .block_iterator import BlockIterator, Walk


class ListedBlocks(BlockIterator):
    mask: BitMask

    @property
    def _shift(self) -> int:
        """From a block's index to that of its cell."""
        return (CELL // self.tiling.block).bit_length() - 1

    def plan(self, work: Work, descends: Value = False, rotates: Value = None) -> Work:
        """An empty list still has an entry, past the end."""
        tables = self.mask.tables
        line = tables.first_line(work.batch, work.head) + ptx.unsigned_divmod(work.row, CELL)[0]
        count, first = (
            ptx.load("global", address, Int32)[0]
            for address in (tables.header(line), tables.entry(line, 0))
        )
        blocks = maximum(count << self._shift, 1)
        return Work(blocks, first & -CELL, line, first, *work[4:])

    def entry(self, line: Value, index: Value, exists: Value = None) -> Value:
        address = self.mask.tables.entry(line, index >> self._shift)
        return ptx.load("global", address, Int32, guard=exists)[0]

    def start(self, entry: Value, index: Value) -> Value:
        return (entry & -CELL) + (index * self.tiling.block & CELL - self.tiling.block)

    def column(self, work: Work, index: Value) -> Value:
        return self.start(self.entry(work.column_step, index), index)

    def visits(self, work: Work, unmasked: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
        following = Var(work.rotation)
        for index in loop(0, work.blocks):
            entry = ptx.uniform(following.get())
            following.set(self.entry(work.column_step, index + 1, index + 1 < work.blocks))
            yield index, self.start(entry, index), entry & PARTIAL != 0

    def walk(self) -> Walk:
        return _Walk(self)


class _Walk(Walk):
    def __init__(self, iterator: ListedBlocks) -> None:
        self._iterator = iterator
        self.column, self._entry, self._following = (Var(Int32(0)) for _ in range(3))
        self._line, self._index, self._blocks = (Var(Int32(0)) for _ in range(3))

    def open(self, work: Work) -> None:
        self._line.set(ptx.uniform(work.column_step))
        self._blocks.set(ptx.uniform(work.blocks))
        self._following.set(work.rotation)
        self._index.set(-1)
        self.advance()

    def is_edge(self, start: Value, unmasked: list[Value]) -> Value:
        return self._entry.get() & PARTIAL != 0

    def is_last(self, work: Work) -> Value:
        return self._index.get() + 1 == self._blocks.get()

    def advance(self) -> None:
        index, entry = self._index.get() + 1, ptx.uniform(self._following.get())
        exists = index + 1 < self._blocks.get()
        self._following.set(self._iterator.entry(self._line.get(), index + 1, exists))
        self.column.set(self._iterator.start(entry, index))
        self._index.set(index)
        self._entry.set(entry)
