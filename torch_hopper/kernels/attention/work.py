"""One tile of work, and the queue that takes it from the planning warp to all the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cutlass import Int32

from ..common import ptx
from ..common.control import Value, repeat_while, when
from ..common.launch import Strided
from ..common.shared import Arena
from ..common.sync import Cursor, Ring


class Work(NamedTuple):
    blocks: Value = 0
    """How many blocks of columns to visit. At least 1; 0 ends the queue."""
    first_column: Value = 0
    column_step: Value = 0
    row: Value = 0
    """The tile's first row. Like the columns, it counts from the start of the sequence."""
    rows: Value = 1
    columns: Value = 1
    shift: Value = 0
    head: Value = 0
    """The head of the output."""
    kv_head: Value = 0
    batch: Value = 0
    """The index into the tensors, so 0 for packed sequences."""
    sequence: Value = 0
    """The index for options. It is -1 for the rows outside all packed sequences."""
    row_origin: Value = 0
    column_origin: Value = 0

    def column(self, index: Value) -> Value:
        return self.first_column + index * self.column_step

    def thread_rows(self, warp: Value) -> list[Value]:
        first = self.row + 16 * warp + (ptx.lane_index() >> 2)
        return [first, first + 8]

    def targets(self, output: Strided, warp: Value) -> list[tuple[Value, Value]]:
        """The address of each of the thread's rows in `output`, and whether that row exists."""
        return [
            (output.at(self.batch, self.row_origin + row, self.head), row < self.rows)
            for row in self.thread_rows(warp)
        ]


_SLOT_BYTES = 64


class WorkQueue:
    def __init__(self, arena: Arena, readers: int, slots: int) -> None:
        self.ring = Ring(arena, slots, 1, readers)
        self._address = arena.take(slots * _SLOT_BYTES)

    def _fields(self, slot: Value) -> list[Value]:
        return [self._address + slot * _SLOT_BYTES + 4 * i for i in range(len(Work._fields))]

    def publish(self, cursor: Cursor, work: Work) -> None:
        slot = cursor.wait_empty()
        with when(ptx.elected()):
            for address, value in zip(self._fields(slot), work, strict=True):
                ptx.store("shared", address, [value])
        cursor.full.arrive()
        cursor.advance()

    def read(self, slot: Value) -> Work:
        """Reading again where a field is used keeps it out of the main loop's registers."""
        return Work(*(ptx.load("shared", address, Int32)[0] for address in self._fields(slot)))

    @contextmanager
    def each(self) -> Iterator[Value]:
        """Run the body on the slot of every tile in turn."""
        cursor = Cursor(self.ring)
        with repeat_while(lambda: ptx.uniform(self.read(cursor.wait_full()).blocks) > 0):
            yield cursor.stage
            ptx.sync_warp()
            cursor.release()
