"""The queue that takes each tile of work from the scheduler's warp to all the others."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from . import ptx
from .dsl import Int32, Value, repeat_while, when
from .pipeline import Pipeline, PipelineState
from .shared import Arena

Item = TypeVar("Item", bound=tuple)
_SLOT_FIELDS = 16


class WorkQueue(Generic[Item]):
    """Of a NamedTuple of integers, in which `blocks` is 0 only at the end."""

    def __init__(
        self, arena: Arena, item_type: type[Item], slots: int, left_out: Collection[str] = ()
    ) -> None:
        """Readers get the defaults of the fields that are `left_out`."""
        self.pipeline = Pipeline(arena, slots).add_producers()
        self._type: Any = item_type
        names = item_type._fields  # type: ignore[attr-defined]
        self._fields = [name for name in names if name not in left_out]
        count = len(self._fields)
        self._slot_bytes = 4 * (count + count % 2 if left_out else _SLOT_FIELDS)
        assert 4 * count <= self._slot_bytes
        self._address = arena.take(slots * self._slot_bytes)

    def add_readers(self, warps: int = 1) -> "WorkQueue[Item]":
        """Each of them must release every item."""
        self.pipeline.add_consumers(warps)
        return self

    def publish(self, state: PipelineState, item: Item) -> None:
        address = self._address + state.wait_empty() * self._slot_bytes
        with when(ptx.elected()):
            for index, name in enumerate(self._fields):
                ptx.store("shared", address, [getattr(item, name)], offset=4 * index)
        state.full.arrive()
        state.advance()

    def read(self, slot: Value) -> Item:
        """Reading again where a field is used keeps it out of the main loop's registers."""
        address = self._address + slot * self._slot_bytes
        fields = {
            name: ptx.load("shared", address, Int32, offset=4 * index)[0]
            for index, name in enumerate(self._fields)
        }
        return self._type(**fields)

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
