"""All the state that some code can have read, given the names that it has mentioned.

A survey starts at a module and at the code's globals. It enters every container, and every
attribute that has one of those names. So it finds more than was read, and never less.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_internals import CHILDREN, TENSOR_TABLES, hook_tables
from .conditions import Conditions, Findings, Mentions
from .guards import MISSING, Check, Guard, description_of, has_changed, stored_items
from .natives import CONSTANTS, check_class, check_function, is_native, is_stateless
from .verdicts import Unsuitable

_MOST_FACTS, _LOWEST_ADDRESS = 20_000, 2**22
_SEQUENCES = tuple, list, deque
_SETS = set, frozenset
_BASES = {object, dict, OrderedDict, defaultdict, SimpleNamespace, ModuleType, *_SEQUENCES, *_SETS}
"""The native classes whose instances' state a survey finds."""
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget",),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class _Table(NamedTuple):
    """Attributes, which are entered once they are mentioned."""

    owner: Any
    entries: Any
    before: dict[str, Any]


class _Variable(NamedTuple):
    """Makes a context variable's value an attribute, which a guard can hold."""

    variable: ContextVar

    @property
    def value(self) -> Any:
        return self.variable.get(MISSING)


@lru_cache(maxsize=1024)
def _fields(kind: type) -> set[str]:
    """What its instances keep outside their dict: slots, and the like of `__name__`."""
    descriptors = MemberDescriptorType, GetSetDescriptorType
    entries = (entry for base in kind.__mro__[:-1] for entry in vars(base).items())
    return {name for name, value in entries if type(value) in descriptors} - {"__dict__"}


class Survey:
    """It raises `Unsuitable` at any state that it cannot guard. `module` may be None."""

    def __init__(self, module: Any, mentions: Mentions) -> None:
        self.facts: list[Any] = []
        """Two modules that give equal ones look the same to the code, but for their tensors."""
        self._module, self._mentions, self.guard = module, mentions, Guard()
        self._places: list[tuple[dict, Any, Any]] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._tables: list[_Table] = []
        self._dicts: list[tuple[dict, dict]] = []
        self._functions: dict[int, list[FunctionType]] = defaultdict(list)
        self._has_address = False
        for root in (module, *mentions.roots.values()):
            self.visit(root)
        for (_, name), scope in mentions.globals.items():
            self._visit_entry(scope, name)

    def mention(self, names: Iterable[str]) -> None:
        if new := {*names} - self._mentions.attributes:
            self._mentions.attributes.update(new)
            for table in [*self._tables]:
                self._enter(table, new)

    def mention_global(self, scope: dict[str, Any], name: str) -> None:
        if (id(scope), name) not in self._mentions.globals:
            self._mentions.globals[id(scope), name] = scope
            self._visit_entry(scope, name)

    def mention_root(self, value: Any) -> None:
        self._mentions.roots[id(value)] = value
        self.visit(value)

    def mention_code(self, code: CodeType) -> None:
        """Before it runs. A special method is called without being named."""
        self._mentions.codes[id(code)] = code
        for function in [*self._functions[id(code)]]:
            self._open(function)
        self.mention([code.co_name])
        if not self._functions[id(code)]:  # a wrapper's name is not the method's
            classes = (x.before for x in self._tables if issubclass(type(x.owner), type))
            methods = [x for kind in classes for x in kind.items() if type(x[1]) is FunctionType]
            self.mention(name for name, method in methods if method.__code__ is code)

    def mention_description(self, kind: type, describe: Callable) -> None:
        """Only a later survey follows it. Our code changes nothing that it finds there."""
        self._mentions.described[kind, describe] = None

    def check_function(self, function: Callable) -> None:
        check_function(function)

    def visit(self, value: Any) -> None:
        kind, facts = type(value), self.facts
        if len(facts) > _MOST_FACTS:
            raise Unsuitable("it can reach too much")
        if kind in CONSTANTS or value is MISSING:
            facts += kind, repr(value) if kind in (float, range) else value  # -0.0 equals 0.0
            self._has_address |= kind is int and value >= _LOWEST_ADDRESS
        elif issubclass(kind, Tensor):
            if value.numel() == 1:  # a guard would take another for it that has its value
                raise Unsuitable("it can reach a scalar tensor that is no attribute")
            self._place({0: value}, 0)
        elif kind is tuple or kind is torch.Size:
            facts += kind, len(value)
            for item in value:
                self.visit(item)
        elif is_stateless(value):
            self._numbers.setdefault(id(value), (len(facts), value))
            facts += id(value), value
        elif kind is BuiltinFunctionType:
            self.check_function(value)
            facts.append(value.__qualname__)
            self.visit(value.__module__ or value.__self__)  # a method has no module
        elif known := self._numbers.get(id(value)):
            facts.append(known[:1])
        else:
            self._numbers[id(value)] = len(facts), value
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._visit_class(value)
        elif kind is FunctionType:
            self.facts += value.__code__, id(value.__globals__)
            self._add_table(value, vars(value))
            self._functions[id(value.__code__)].append(value)
            if id(value.__code__) in self._mentions.codes:
                self._open(value)
        elif kind is ContextVar:
            self.visit(self.guard.attribute(_Variable(value), "value"))
        elif kind in _PARTS:
            self.facts.append(kind)
            for name in _PARTS[kind]:
                self.visit(getattr(value, name))
        else:
            self._visit_instance(value)

    def _visit_class(self, kind: type) -> None:
        self.facts += id(kind), kind, len(vars(kind))  # a new special method needs no mention
        if is_native(kind):
            check_class(kind)
            return
        self._add_table(kind, vars(kind))
        for other in (type(kind), *self.guard.attribute(kind, "__bases__")):
            self.visit(other)

    def _visit_instance(self, value: Any) -> None:
        kind, guard = type(value), self.guard
        if issubclass(kind, Enum):
            self.facts.append(value)
        elif any(is_native(base) and base not in _BASES for base in kind.__mro__):
            raise Unsuitable(f"it can reach a {kind.__name__}")
        self.visit(kind)
        if issubclass(kind, dict):
            self._visit_dict(value)
        elif issubclass(kind, (*_SEQUENCES, *_SETS)):
            if not issubclass(kind, tuple | frozenset):
                guard.content(value)
            self.facts.append(len(value))
            for item in value:
                self.visit(item)
        elif issubclass(kind, SimpleNamespace):  # its `==` and `repr` name no attribute
            self._visit_dict(vars(value))
        if is_native(kind) and kind not in (ModuleType, deque):
            return
        guard.kind(value)
        state = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        self._add_table(value, state)
        if issubclass(kind, nn.Module):
            self._visit_module(value)

    def _visit_dict(self, entries: dict) -> None:
        self._dicts.append((entries, stored_items(entries)))
        self.facts.append(len(entries))
        self.visit(getattr(entries, "default_factory", None))
        for key in entries:
            self.visit(key)
            self._visit_entry(entries, key)

    def _visit_module(self, module: nn.Module) -> None:
        for name in (CHILDREN, *TENSOR_TABLES):
            self._add_table(module, self.guard.entry(vars(module), name))
        for table, key in hook_tables(module) if module is not self._module else ():
            if table.get(key):
                raise Unsuitable("a part of it has hooks")
            self.guard.blanks[id(table), key] = table, key
        for kind, describe in self._mentions.described:
            if type(module) is kind:
                self.visit(description_of(module, describe, self.guard))

    def _open(self, function: FunctionType) -> None:
        self.guard.attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            self.visit(self.guard.attribute(function, name))
        for cell in function.__closure__ or ():
            self.visit(self.guard.attribute(cell, "cell_contents"))

    def _add_table(self, owner: Any, entries: Any) -> None:
        self._tables.append(table := _Table(owner, entries, {**entries}))
        self._enter(table, self._mentions.attributes)

    def _enter(self, table: _Table, names: set[str]) -> None:
        owner, entries, _ = table
        kind: type = type(owner)
        fields = _fields(kind) & names
        for name in sorted(entries.keys() & names | fields):
            self.facts.append(name)
            if name in fields:
                self.visit(self.guard.attribute(owner, name))
            elif issubclass(kind, type):
                self.guard.attribute(owner, name)
                self.visit(entries[name])
            else:
                self.guard.places.add((id(owner), name))
                self._visit_entry(entries, name)
        self.facts.append(MISSING)

    def _visit_entry(self, table: dict, key: Any) -> None:
        if issubclass(type(dict.get(table, key)), Tensor):
            self._place(table, key)
        else:
            self.visit(self.guard.entry(table, key))

    def _place(self, table: dict, key: Any) -> None:
        self.facts.append(Tensor)
        self._places.append((table, key, dict.get(table, key)))

    def _changed_containers(self) -> list[tuple[Any, Any]]:
        """Each with its copy from when it was found."""
        return [x for x in (*self._dicts, *self.guard.contents.values()) if has_changed(*x)]

    def check_unchanged(self) -> None:
        """Since each part was found. An attribute may have come, or a tensor been exchanged."""
        names = self._mentions.attributes
        for _, entries, before in self._tables:
            mentioned = (entries.keys() | before.keys()) & names
            if any(entries.get(x, MISSING) is not before.get(x, MISSING) for x in mentioned):
                raise Unsuitable("it sets an attribute")
        has_other_keys = any([*now] != [*before] for now, before in self._dicts)
        has_other_tensor = any(dict.get(table, key) is not x for table, key, x in self._places)
        if has_other_keys or has_other_tensor or self._changed_containers():
            raise Unsuitable("it writes to a container")
        if not Check(self.guard).holds():
            raise Unsuitable("it sets a variable")

    def check_covers(self, other: "Survey") -> None:
        missed = (x for key, (_, x) in other._numbers.items() if key not in self._numbers)
        if any(issubclass(type(x), nn.Module) for x in missed):
            raise Unsuitable("it calls a module of unknown origin")
        codes = self._mentions.codes
        nested = {id(constant) for code in codes.values() for constant in code.co_consts}
        for key in codes.keys() - nested:  # its variables, and where it lies, would have no guard
            if not self._functions[key]:
                raise Unsuitable(f"it calls {codes[key].co_name}, of unknown origin")

    def guard_keys(self) -> None:
        """As they are now. A new attribute may hide another, or be one that the code asked for."""
        for owner, entries, _ in self._tables:
            if issubclass(type(owner), type | ModuleType | FunctionType):
                self.guard.sizes[id(owner)] = entries, len(entries)
            else:
                self.guard.keys[id(entries)] = entries, [*entries]
        self.guard.keys |= {id(entries): (entries, [*entries]) for entries, _ in self._dicts}

    def check_addresses(self) -> None:
        if self._has_address and any(name == "id" for _, name in self._mentions.globals):
            raise Unsuitable("it may know an object by its address")

    def conditions(self) -> Conditions:
        self.check_addresses()
        self.guard_keys()
        places = [place[:2] for place in self._places]
        objects = [pair for pair in self._numbers.values() if pair[1] is not self._module]
        found = Findings(self.guard, places, objects)
        return Conditions(self._module, self._mentions, (*self.facts,), found)
