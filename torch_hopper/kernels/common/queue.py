"""The queue that takes each tile of work from the planning warp to all the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from cutlass import Int32

from . import ptx
from .control import Value, repeat_while, when
from .shared import Arena
from .sync import Cursor, Ring

_SLOT_BYTES = 64
Item = TypeVar("Item", bound=tuple)


class WorkQueue(Generic[Item]):
    """Of a NamedTuple of integers, in which `blocks` is 0 only at the end."""

    def __init__(self, arena: Arena, item_type: type[Item], readers: int, slots: int) -> None:
        self.ring = Ring(arena, slots, 1, readers)
        self._type: Any = item_type
        self._address = arena.take(slots * _SLOT_BYTES)

    def publish(self, cursor: Cursor, item: Item) -> None:
        address = self._address + cursor.wait_empty() * _SLOT_BYTES
        with when(ptx.elected()):
            for index, value in enumerate(item):
                ptx.store("shared", address, [value], offset=4 * index)
        cursor.full.arrive()
        cursor.advance()

    def read(self, slot: Value) -> Item:
        """Reading again where a field is used keeps it out of the main loop's registers."""
        address, fields = self._address + slot * _SLOT_BYTES, range(len(self._type._fields))
        return self._type(*(ptx.load("shared", address, Int32, offset=4 * i)[0] for i in fields))

    @contextmanager
    def each(self) -> Iterator[Value]:
        """Run the body on the slot of every item in turn."""
        cursor = Cursor(self.ring)

        def has_next() -> Value:
            item: Any = self.read(cursor.wait_full())
            return ptx.uniform(item.blocks) > 0

        with repeat_while(has_next):
            yield cursor.stage
            ptx.sync_warp()
            cursor.release()
