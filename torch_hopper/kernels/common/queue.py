"""The queue that takes each tile of work from the scheduler's warp to all the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from . import ptx
from .dsl import Int32, Value, repeat_while, when
from .pipeline import Pipeline, PipelineState
from .shared import Arena

Item = TypeVar("Item", bound=tuple)


class WorkQueue(Generic[Item]):
    """Of a NamedTuple of integers, in which `blocks` is 0 only at the end."""

    def __init__(self, arena: Arena, item_type: type[Item], slots: int, fields: int = 16) -> None:
        """A slot has room for so many `fields`. Any further ones keep their defaults."""
        self.pipeline = Pipeline(arena, slots).add_producers()
        self._type: Any = item_type
        self._slot_bytes, self._fields = 4 * fields, range(min(fields, len(item_type())))
        self._address = arena.take(slots * self._slot_bytes)

    def add_readers(self, warps: int = 1) -> "WorkQueue[Item]":
        """Each of them must release every item."""
        self.pipeline.add_consumers(warps)
        return self

    def publish(self, state: PipelineState, item: Item) -> None:
        address = self._address + state.wait_empty() * self._slot_bytes
        with when(ptx.elected()):
            for index in self._fields:
                ptx.store("shared", address, [item[index]], offset=4 * index)
        state.full.arrive()
        state.advance()

    def read(self, slot: Value) -> Item:
        """Reading again where a field is used keeps it out of the main loop's registers."""
        address, fields = self._address + slot * self._slot_bytes, self._fields
        return self._type(*(ptx.load("shared", address, Int32, offset=4 * i)[0] for i in fields))

    def read_uniform(self, slot: Value) -> Item:
        return self._type(*map(ptx.uniform, self.read(slot)))

    @contextmanager
    def each(self) -> Iterator[Value]:
        """Run the body on the slot of every item in turn."""
        state = PipelineState(self.pipeline)

        def has_next() -> Value:
            item: Any = self.read(state.wait_full())
            return ptx.uniform(item.blocks) > 0

        with repeat_while(has_next):
            yield state.stage
            ptx.sync_warp()
            state.release()
