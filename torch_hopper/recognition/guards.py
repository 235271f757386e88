"""Records what a decision relied on, so that one comparison tells whether it still stands."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sized
from copy import copy
from itertools import repeat
from operator import is_, is_not, ne
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from .._torch_internals import CHILDREN, TENSOR_TABLES, hook_tables
from .verdicts import Unsuitable

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "MISSING"})()
CONTAINERS = dict, list, set, deque
_get, _ABSENT = dict.get, repeat(MISSING)


def stored_items(table: dict) -> dict:
    """A plain copy, in its order. A subclass's own methods may compute other items."""
    keys = OrderedDict.__iter__(table) if isinstance(table, OrderedDict) else dict.keys(table)
    return {key: _get(table, key) for key in keys}


def has_changed(container: Any, known: Any) -> bool:
    def identities(values: Any) -> list[int]:
        return list(map(id, stored_items(values).values() if isinstance(values, dict) else values))

    return (
        container != known if isinstance(known, set) else identities(container) != identities(known)
    )


class Guard:
    """Whatever is read through it is recorded. Parameters are not: calls fetch them anew."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, Any], tuple[dict, Any, Any]] = {}
        """Dicts, keys, and the objects that they must still give."""
        self.blanks: dict[tuple[int, Any], tuple[dict, Any]] = {}
        """Dicts, and keys that must still give nothing, or something empty."""
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.contents: dict[int, tuple[Any, Any]] = {}
        """Containers and their copies."""
        self.keys: dict[int, tuple[dict, list]] = {}
        """Dicts, and the keys that they must keep."""
        self.sizes: dict[int, tuple[Sized, int]] = {}
        """Namespaces that are too large for that, and their lengths."""
        self.places: set[tuple[int, str]] = set()
        """The objects and names that `entries` and `blanks` stand for."""

    def include(self, other: "Guard") -> None:
        self.entries |= other.entries
        self.blanks |= other.blanks
        self.attributes |= other.attributes
        self.contents |= other.contents
        self.keys |= other.keys
        self.sizes |= other.sizes
        self.places |= other.places

    def shared_with(self, other: "Guard") -> "Guard":
        """The conditions that both have."""

        def shared(rows: dict, others: dict, differ: Callable[[Any, Any], bool]) -> dict:
            pairs = ((key, row, others.get(key)) for key, row in rows.items())
            return {key: row for key, row, twin in pairs if twin and not differ(row[-1], twin[-1])}

        guard = Guard()
        guard.entries = shared(self.entries, other.entries, is_not)
        guard.attributes = shared(self.attributes, other.attributes, is_not)
        guard.contents = shared(self.contents, other.contents, has_changed)
        guard.keys = shared(self.keys, other.keys, ne)
        guard.sizes = shared(self.sizes, other.sizes, ne)
        guard.blanks, guard.places = self.blanks, self.places
        return guard

    def entry(self, table: dict, key: Any) -> Any:
        value = _get(table, key, MISSING)
        self.entries[id(table), key] = table, key, value
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        self.attributes[id(owner), name] = owner, name, value
        return value

    def content(self, container: Any) -> None:
        self.contents.setdefault(id(container), (container, copy(container)))

    def kind(self, module: nn.Module) -> Any:
        return self.attribute(module, "__class__")

    def children(self, module: nn.Module) -> dict[str, Any]:
        return self.read(module, CHILDREN)

    def read(self, owner: Any, name: str) -> Any:
        """The attribute, or `MISSING`. Of a module's class, it is the bare function or property."""
        is_module = isinstance(owner, nn.Module)
        value = self._of_module(owner, name) if is_module else self.attribute(owner, name)
        if isinstance(value, CONTAINERS) and (value or not is_module):
            self.content(value)
        return value

    def _of_module(self, module: nn.Module, name: str) -> Any:
        state = vars(module)
        self.places.add((id(module), name))
        if name in state[CHILDREN] and name not in state:
            return self.entry(self.entry(state, CHILDREN), name)
        tables = [state[table] for table in TENSOR_TABLES]
        for table in tables:
            if name in table:
                return self.entry(table, name) if table[name] is None else table[name]
        if name in state:
            if not isinstance(state[name], CONTAINERS) or state[name]:
                return self.entry(state, name)
            self.blanks[id(state), name] = state, name
            return state[name]
        value = self.attribute(self.kind(module), name)
        # An instance can hide anything of its class but a property or a special method.
        if isinstance(value, FunctionType) and not name.startswith("__"):
            self.blanks[id(state), name] = state, name
        elif not isinstance(value, property | FunctionType):
            self.entry(state, name)
        for table in (state[CHILDREN], *tables) if value is MISSING else ():
            self.entry(table, name)
        return value

    def is_bare(self, module: nn.Module) -> bool:
        """Whether calling it runs its class's `forward`, and nothing else."""
        kind, is_bare = self.kind(module), True
        self.attribute(kind, "forward")
        for table, key in ((vars(module), "forward"), *hook_tables(module)):
            self.places.add((id(module), key))
            if value := table.get(key):
                is_bare = False
                self.entry(table, key)
                if isinstance(value, dict):
                    self.content(value)
            else:
                self.blanks[id(table), key] = table, key
        return is_bare and self.attribute(kind, "__call__") is nn.Module.__call__


def description_of(module: nn.Module, describe: Callable[[Any, Guard], Any], guard: Guard) -> Any:
    """None if the module is `Unsuitable`. `guard` gets the conditions of either."""
    try:
        return describe(module, guard)
    except Unsuitable:
        return None


def _columns(rows: Iterable[tuple]) -> list[list]:
    return [list(column) for column in zip(*rows, strict=True)]


def _equals_only_itself(value: Any) -> bool:
    return (
        value is None
        or value is MISSING
        or isinstance(value, nn.Module | FunctionType | ModuleType | str)
    )


class Check:
    """A guard as flat lists, which C loops compare.

    It refers neither to the module that it is about nor to that module's `__dict__`. So the module
    can keep it, and is still freed when its last user lets go of it.
    """

    def __init__(self, guard: Guard, module: nn.Module | None = None) -> None:
        state = None if module is None else vars(module)
        entries = [row for key, row in guard.entries.items() if key not in guard.blanks]
        sequences, sizes = [], [*guard.sizes.values()]
        for container, known in guard.contents.values():
            if isinstance(container, dict):
                sizes.append((container, len(known)))
                unlisted = (key for key in known if (id(container), key) not in guard.entries)
                entries += [(container, key, _get(known, key)) for key in unlisted]
            else:
                sequences.append((container, known))
        blanks = guard.blanks.values()
        attributes = [row for row in guard.attributes.values() if row[0] is not module]
        self._kind = type(module)
        self._state = [row[1:] for row in entries if row[0] is state]
        self._state_blanks = [key for table, key in blanks if table is state]
        # Lists compare fastest with `==`, but a number also equals a tensor, and a dict its copy.
        entries = [row for row in entries if row[0] is not state]
        strict = [row for row in entries if not _equals_only_itself(row[2])]
        self._entries = _columns(strict + [row for row in entries if _equals_only_itself(row[2])])
        self._identical = [row[2] for row in strict]
        self._blanks = _columns(row for row in blanks if row[0] is not state)
        self._kinds = _columns(row[::2] for row in attributes if row[1] == "__class__")
        self._attributes = _columns(row for row in attributes if row[1] != "__class__")
        self._sizes, self._sequences = _columns(sizes), _columns(sequences)
        self._keys = _columns(row for row in guard.keys.values() if row[0] is not state)

    def holds(self, module: nn.Module | None = None) -> bool:
        if type(module) is not self._kind:
            return False
        if module is not None:
            get = module.__dict__.get
            for key, value in self._state:
                if get(key, MISSING) is not value:
                    return False
            if self._state_blanks and any(map(get, self._state_blanks)):
                return False
        if (x := self._blanks) and any(map(_get, *x)):
            return False
        if (x := self._kinds) and list(map(type, x[0])) != x[1]:
            return False
        if (x := self._sizes) and list(map(len, x[0])) != x[1]:
            return False
        try:
            if (x := self._keys) and list(map(list, x[0])) != x[1]:
                return False
            if x := self._entries:
                found = list(map(_get, x[0], x[1], _ABSENT))
                if not all(map(is_, found, self._identical)) or found != x[2]:
                    return False
            if (x := self._attributes) and list(map(getattr, x[0], x[1], _ABSENT)) != x[2]:
                return False
            return not (x := self._sequences) or x[0] == x[1]
        except (RuntimeError, ValueError):  # an array has come since, and has no truth value
            return False
