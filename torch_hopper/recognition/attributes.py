"""Watches what a forward reads from its module. The forward never gets the module itself."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._torch_internals import CHILDREN
from .code import CodeWatcher, enter
from .guards import CONTAINERS, MISSING, Guard, has_changed
from .verdicts import Unsuitable

Path = tuple[Any, ...]
"""From the module to a value: the names of attributes, and keys or indices in 1-tuples."""
IS_BARE = "<is bare>"
"""Is read like an attribute: whether calling a module runs only its class's `forward`."""
_CONSTANTS = (NoneType, int, float, str, bytes, Enum, torch.Size, torch.dtype, torch.device, range)
_CODE = FunctionType, BuiltinFunctionType, type, ModuleType, property


class Opaque:
    """A value that the forward may pass on, but not look at."""

    def __init__(self, name: str) -> None:
        self.label = name

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsuitable(f"it depends on {self.label}")

    __bool__ = __eq__ = __index__ = __float__ = __hash__ = __str__ = _refuse


def original_class(module: nn.Module) -> Any:
    """The class whose `forward` the module would run without us."""
    kind = type_before_parametrizations(module)
    return getattr(kind, "_original", kind)


def home_of(function: Any) -> str:
    """The name of the Python module that defines it, whatever `functools.wraps` has claimed."""
    scope = getattr(function, "__globals__", None)
    return (scope.get("__name__") if scope else getattr(function, "__module__", None)) or ""


def runs_as_recognised(module: nn.Module, guard: Guard) -> bool:
    """Whether a call of it does no more than its original `forward`, or ours in its place."""
    if not guard.is_bare(module):
        return False
    forward = type(module).forward
    return home_of(forward).startswith("torch_hopper.") or forward is original_class(module).forward


def _summary(value: Any) -> Any:
    """Is equal for two values if a forward can tell them apart only by reading on."""
    if isinstance(value, _CONSTANTS):
        return type(value), repr(value) if isinstance(value, float) else value  # -0.0 equals 0.0
    if isinstance(value, _CODE) or value is MISSING:
        return value
    if isinstance(value, MethodType):
        return MethodType, value.__func__
    if isinstance(value, partial):
        given = *value.args, *value.keywords.values()
        is_constant = all(isinstance(x, _CONSTANTS) for x in given)
        return (_summary(value.func), value.args, {**value.keywords}) if is_constant else partial
    if isinstance(value, Tensor):
        return Tensor, tuple(value.shape)
    if isinstance(value, (tuple, *CONTAINERS)):
        return type(value), frozenset(value) if isinstance(value, set) else _keys(value)
    return original_class(value) if isinstance(value, nn.Module) else type(value)


def _keys(container: Any) -> tuple:
    return tuple(container if isinstance(container, dict) else range(len(container)))


class Reader:
    """Follows paths from a module. `guard` records the reads, and `facts` what they gave.

    Args:
        assumed: values that stand in for all attributes of these names.
    """

    def __init__(self, module: nn.Module, assumed: Mapping[str, Any]) -> None:
        self.guard, self.assumed = Guard(), assumed
        self.facts: dict[Path, Any] = {}
        self.values: dict[Path, Any] = {(): module}

    def read(self, path: Path) -> Any:
        if path not in self.values:
            self.values[path] = self._step(self.values[path[:-1]], path[-1])
            self.facts[path] = _summary(self.values[path])
        return self.values[path]

    def finds(self, facts: Mapping[Path, Any]) -> bool:
        """Whether a forward would read here what it has read from another module."""
        for path, fact in facts.items():
            self.read(path)
            if self.facts[path] != fact:
                return False
        return True

    def _step(self, owner: Any, step: Any) -> Any:
        if isinstance(step, tuple):
            value = owner[step[0]]
            if isinstance(value, CONTAINERS):
                self.guard.content(value)
            return value
        if step in self.assumed:
            return self.assumed[step]
        return self.guard.is_bare(owner) if step == IS_BARE else self.guard.read(owner, step)


class Proxies:
    """Makes what the forward sees in place of a module and of all that it holds."""

    def __init__(self, reader: Reader, code: CodeWatcher) -> None:
        self.reader, self.code = reader, code
        self.unwatched: Callable[[], AbstractContextManager] = nullcontext
        """In it, asking a real tensor for its shape is no operation of the forward."""
        self.calls: dict[Path, Callable] = {}
        """What runs in place of these children."""
        self.tensors: dict[Path, Callable[[], Tensor]] = {}
        """What gives the samples for these tensors. The forward gets no real one."""
        self._made: dict[Path, Any] = {}
        self._copies: list[tuple[Any, Any]] = []

    def at(self, path: Path) -> Any:
        with self.unwatched():
            value = self.reader.read(path)
        if value is MISSING:
            raise AttributeError(path[-1])
        if isinstance(value, Tensor):
            if path not in self.tensors:
                raise Unsuitable(f"it reads the tensor {path[-1]}")
            self.code.check_probes(path[-1])
            return self.tensors[path]()
        if isinstance(value, property) or self._is_method(path, value):
            function = self.code.meet(value.fget if isinstance(value, property) else value)
            method = MethodType(function, self.at(path[:-1]))
            return enter(method) if isinstance(value, property) else method
        if isinstance(value, (tuple, *CONTAINERS)) and not isinstance(value, torch.Size):
            return self._container(path, value)
        if path not in self._made:
            self._made[path] = self._wrap(path, value)
        return self._made[path]

    def check_unchanged(self) -> None:
        if any(has_changed(*pair) for pair in self._copies):
            raise Unsuitable("it has a side effect: it writes to a container of the module")

    def _is_method(self, path: Path, value: Any) -> bool:
        if not isinstance(value, FunctionType):
            return False
        owner = self.reader.values[path[:-1]]
        if not isinstance(owner, nn.Module) or path[-1] in vars(owner):
            return False
        return any(vars(kind).get(path[-1]) is value for kind in type(owner).__mro__)

    def _wrap(self, path: Path, value: Any) -> Any:
        if isinstance(value, MethodType):
            if value.__self__ is self.reader.values[path[:-1]]:
                return MethodType(self.code.meet(value.__func__), self.at(path[:-1]))
            return MethodType(self.code.meet(value.__func__), self.at((*path, "__self__")))
        if isinstance(value, partial):
            if self.reader.facts[path] is partial or isinstance(value.func, MethodType):
                raise Unsuitable(f"it calls {path[-1]}, which holds more than constants")
            self.code.meet(value.func)
            return value
        if isinstance(value, (Enum, *_CODE)) or type(value) is int:  # which may be an address
            return self.code.meet(value)
        if isinstance(value, (Opaque, *_CONSTANTS)):
            return value
        proxy = object.__new__(Proxy)
        object.__setattr__(proxy, "_place", (self, path))
        return proxy

    def _container(self, path: Path, value: Any) -> Any:
        if (kind := type(value)) not in (tuple, OrderedDict, *CONTAINERS):
            self.code.refuse(f"it reads a {kind.__name__}")
        if kind is set:
            made: Any = set(value)
        elif path[-1] == CHILDREN:
            made = {name: self.at((*path[:-1], name)) for name in value}
        else:
            made = {key: self.at((*path, (key,))) for key in _keys(value)}
            made = kind(made if isinstance(value, dict) else made.values())
        self._copies.append((made, copy(made)))
        return made

    def call(self, path: Path, /, *args: Any, **keywords: Any) -> Any:
        if path in self.calls:
            return self.calls[path](*args, **keywords)
        is_module = isinstance(self.reader.values[path], nn.Module)
        if is_module and not self.reader.read((*path, IS_BARE)):
            raise Unsuitable(f"its {path[-1]} has hooks")
        return enter(self.at((*path, "forward" if is_module else "__call__")), *args, **keywords)


def path_of(proxy: Any) -> Path:
    return object.__getattribute__(proxy, "_place")[1]


def _special(name: str) -> Callable:
    return lambda proxy, *args: enter(Proxy.__getattribute__(proxy, name), *args)


def _refuse_value(proxy: Any, *_: Any) -> Any:
    proxies, path = object.__getattribute__(proxy, "_place")
    proxies.code.refuse(f"it compares, hashes or prints {path[-1] if path else 'its module'}")


class Proxy:
    """It passes for the object at its path, also before `isinstance` and `super`."""

    forward = None
    """For code that asks `type(self)` whether it is the outermost `forward`."""

    def __getattribute__(self, name: str) -> Any:
        proxies, path = object.__getattribute__(self, "_place")
        if name == "__class__":
            kind = type(proxies.reader.values[path])
            return proxies.code.meet(kind) if name in proxies.code.line.attributes else kind
        if name == "__dict__":
            raise Unsuitable("it reads its own __dict__")
        return proxies.at((*path, name))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unsuitable(f"it has a side effect: it sets {name}")

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        proxies, path = object.__getattribute__(self, "_place")
        return proxies.call(path, *args, **keywords)

    def __bool__(self) -> bool:
        if hasattr(self, "__bool__"):
            return enter(self.__bool__)
        return not hasattr(self, "__len__") or len(self) > 0

    __eq__ = __hash__ = __repr__ = _refuse_value
    __len__, __iter__ = _special("__len__"), _special("__iter__")
    __getitem__, __contains__ = _special("__getitem__"), _special("__contains__")
