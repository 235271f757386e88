"""Watches the Python that a forward runs: which functions, what they look up, what they change."""

import dis
import logging
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache, partial
from inspect import CO_VARKEYWORDS
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch_internals import TENSOR_FUNCTION_MODULES
from .guards import CONTAINERS, MISSING, Guard, has_changed
from .verdicts import Unsuitable

_PURE_MODULES = {"abc", "collections", "_collections_abc", "enum", "functools", "types", "typing"}
_PURE_BUILTIN_MODULES = {"builtins", "math", "_operator", "_abc", "_functools", "torch"}
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "setattr", "delattr", "globals"}
_VALUES = str, int, float, tuple, frozenset, Tensor, ContextVar, *CONTAINERS
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}


def enter(function: Callable, *args: Any, **keywords: Any) -> Any:
    """Calls it under the watcher's eyes. Whatever else this package calls is not watched."""
    return function(*args, **keywords)


class _Names(NamedTuple):
    lookups: list[list[str]]
    """The dotted names that start at a global or in the closure, after the kind of that start."""
    stores: list[tuple[str, bool]]
    """What it may set outside its frame, and whether that is an attribute of its first argument."""


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    names, is_open, previous, attribute = _Names([], []), False, None, None
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname in _STORES or (step.opname == "STORE_DEREF" and name in code.co_freevars):
            is_on_first = step.opname == "STORE_ATTR" and previous in code.co_varnames[:1]
            names.stores.append((name, is_on_first))
        if step.opname == "LOAD_ATTR" and (attribute, name) == ("device", "type"):
            raise Unsuitable("it depends on the kind of device")  # and trials run on the CPU
        attribute = name if step.opname == "LOAD_ATTR" else None
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.lookups.append([step.opname, name])
            is_open = True
        elif is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.lookups[-1].append(name)
        else:
            is_open = False
        # Since Python 3.13, one instruction may load two variables.
        last = name[-1] if isinstance(name, tuple) and name else name
        previous = last if step.opname.startswith("LOAD_FAST") else None
    return names


class Variable(NamedTuple):
    """Makes a context variable's value an attribute, which a guard can hold."""

    variable: ContextVar

    @property
    def value(self) -> Any:
        return self.variable.get(MISSING)


class CodeWatcher:
    """Records in `guard` all that the code finds other than through its arguments."""

    def __init__(self) -> None:
        self.guard = Guard()
        self.keywords: set[str] = set()
        """Strings by which a function might look something up in its `**kwargs`."""
        self.allowed_builtins: set[Callable] = set()
        """They ask about the world, and the recogniser tries each of their answers."""
        self._trusted: set[int] = set()
        self._met: dict[int, Any] = {}
        self._functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._frames: set[FrameType] = set()
        self._passages: set[FrameType] = set()
        """Those between a call of a module and its `forward`."""
        self._objection: Unsuitable | None = None

    def trust(self, value: Any) -> None:
        """Its methods and its state are not watched."""
        self._trusted.add(id(value))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a thread of its own, which has no profiler to displace."""
        self._objection = None
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._frames.clear()
            self._passages.clear()
            self._undo_writes()
            if self._objection is not None:  # even if the forward caught it
                raise self._objection

    def _undo_writes(self) -> None:
        for container, known in self.guard.contents.values():
            if has_changed(container, known):
                container.clear()
                (container.extend if isinstance(known, list | deque) else container.update)(known)
                self._objection = Unsuitable("it has a side effect: it writes to a global")

    def meet(self, value: Any) -> Any:
        """Notes something that the code can reach."""
        if id(value) in self._met or id(value) in self._trusted:
            return value
        self._met[id(value)] = value
        inner: Any = ()
        if isinstance(value, FunctionType):
            self._functions[value.__code__].append(value)
        elif isinstance(value, MethodType):
            inner = value.__func__, value.__self__
        elif isinstance(value, partial):
            inner = value.func, value.args, value.keywords
        elif isinstance(value, (tuple, *CONTAINERS)):
            if not isinstance(value, tuple):
                self.guard.content(value)
            inner = value.values() if isinstance(value, dict) else value
        elif isinstance(value, ContextVar):
            inner = [self.guard.attribute(Variable(value), "value")]
        elif any(kind.__module__ == "_thread" for kind in type(value).__mro__):
            raise Unsuitable("it depends on the thread that runs it")
        elif not isinstance(value, type | ModuleType | Enum | Tensor | nn.Module | logging.Logger):
            inner = [vars(value)] if hasattr(value, "__dict__") else ()
        for part in list(inner):
            self.meet(part)
        return value

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "call":
                caller: Any = frame.f_back
                is_reached = caller in self._frames or caller in self._passages
                if is_reached or caller.f_code is enter.__code__:
                    self._on_call(frame)
            elif (
                event == "c_call"
                and frame in self._frames
                and argument not in self.allowed_builtins
            ):
                _check_builtin(argument)
        except Unsuitable as objection:
            self._objection = objection
            raise

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code is nn.Module.__call__.__code__:
            module = self.meet(first_argument(frame))
            if not self.guard.is_bare(module):
                raise Unsuitable(f"it calls a {type(module).__name__} that has hooks")
            self.meet(type(module).forward)
            self._passages.add(frame)
        elif frame.f_back in self._passages and frame.f_globals is nn.Module.__call__.__globals__:
            self._passages.add(frame)
        elif self._is_to_watch(frame):
            self._frames.add(frame)
            self._scan(frame)

    def _is_to_watch(self, frame: FrameType) -> bool:
        source, code = frame.f_globals.get("__name__", ""), frame.f_code
        package = source.partition(".")[0]
        if package == "torch_hopper" or package in _PURE_MODULES or source == "torch.compiler":
            return False
        first = first_argument(frame)
        if source in TENSOR_FUNCTION_MODULES or id(first) in self._trusted:
            return False
        if issubclass(type(first), nn.Module) and not vars(first):
            return False  # it is being built, as an activation that is looked up by its name
        is_layer = source.startswith("torch.nn.modules")
        if package in sys.stdlib_module_names or (package == "torch" and not is_layer):
            raise Unsuitable(f"it calls {source}.{code.co_name}")
        return True

    def _scan(self, frame: FrameType) -> None:
        code, guard, scope = frame.f_code, self.guard, frame.f_globals
        # It may have been reached by a way that is not followed below, such as a local import.
        if getattr(scope.get(code.co_name), "__code__", None) is code:
            self.meet(guard.entry(scope, code.co_name))
        first, (lookups, stores) = first_argument(frame), _names_in(code)
        is_module = issubclass(type(first), nn.Module)
        for name, is_on_first in stores:
            # Writes to these two kinds of object are seen when they happen.
            is_seen = (
                type(first) is not first.__class__
                or id(getattr(first, "__dict__", 0)) in guard.contents
            )
            if not (is_on_first and is_seen):
                raise Unsuitable(f"it has a side effect: {code.co_name} sets {name}")
        if is_module:
            for name in code.co_names:
                if not name.startswith("__") and hasattr(first, name):
                    self.meet(guard.read(first, name))
        if "super" in code.co_names or id(first) in self._met:
            for kind in first.__class__.__mro__:
                for name in vars(kind).keys() & {*code.co_names} - {"__dict__", "__class__"}:
                    self.meet(guard.attribute(kind, name))
        if code.co_flags & CO_VARKEYWORDS:
            self.keywords |= {text for text in code.co_consts if isinstance(text, str)}
        closures = []
        for function in self._functions[code]:
            guard.attribute(function, "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.meet(guard.attribute(function, name))
            closures.append(dict(zip(code.co_freevars, function.__closure__ or (), strict=True)))
        for start, name, *rest in lookups:
            if start == "LOAD_DEREF":
                cells = [closure[name] for closure in closures if name in closure]
                for cell in cells:
                    self._follow(guard.attribute(cell, "cell_contents"), rest)
            elif name in scope:
                self._follow(guard.entry(scope, name), rest)

    def _follow(self, value: Any, names: list[str]) -> None:
        for name in names:
            is_enum = isinstance(value, type) and issubclass(value, Enum)
            is_leaf = value is MISSING or isinstance(value, (Enum, logging.Logger, *_VALUES))
            if is_enum or is_leaf or id(value) in self._trusted:
                break
            value = self.guard.read(self.meet(value), name)
        self.meet(value)


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], MISSING) if code.co_argcount else MISSING


def _check_builtin(function: Any) -> None:
    """It must neither act on the world nor ask about it. `Operations` judges tensor functions."""
    name, owner = function.__name__, function.__self__
    package = (function.__module__ or "").partition(".")[0]
    is_pure = package in _PURE_BUILTIN_MODULES or issubclass(type(owner), _VALUES)
    if not is_pure or name in _IMPURE_BUILTINS or "autocast" in name:
        raise Unsuitable(f"it calls {name}")
