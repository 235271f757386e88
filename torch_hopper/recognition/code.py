"""Watches the Python that a trial runs, and stops it before a line that would have an effect."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import CO_VARKEYWORDS
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor, nn

from .._torch_internals import DISPATCHING_MODULES, MODULE_CALL, TENSOR_FUNCTION_MODULES
from .conditions import Mentions
from .frames import computed_names, first_argument, is_ours, mention_line, tracing
from .lines import Line, lines_of
from .survey import Survey
from .verdicts import Unsuitable

_PURE_MODULES = {"abc", "collections", "_collections_abc", "enum", "functools", "types", "typing"}
_UNWATCHED_MODULES = {"torch.compiler", *TENSOR_FUNCTION_MODULES, *DISPATCHING_MODULES}
_MODES = re.compile("autocast|default_dtype")
"""A trial's thread has its own, and its verdict must hold for all."""


def enter(function: Callable, *args: Any, **keywords: Any) -> Any:
    """Calls it under the watcher's eyes. Whatever else this package calls is not watched."""
    return function(*args, **keywords)


class _Surroundings(Survey):
    """All that the code finds other than through its arguments."""

    def __init__(self, allowed: set[Callable]) -> None:
        self._allowed = allowed
        super().__init__(None, Mentions.blank({}))

    def check_function(self, function: Callable) -> None:
        if _MODES.search(function.__name__) and function not in self._allowed:
            raise Unsuitable(f"it can reach {function.__name__}")
        super().check_function(function)

    def _place(self, table: dict, key: Any) -> None:
        self.guard.entry(table, key)
        raise Unsuitable("it can reach a tensor that is not its module's")

    def leave_out(self, value: Any) -> None:
        self._numbers[id(value)] = len(self.facts), value

    def undo_writes(self) -> bool:
        """Whether there were any."""
        changed = self._changed_containers()
        for container, known in changed:
            container.clear()
            (container.extend if isinstance(known, list | deque) else container.update)(known)
        return bool(changed)


class CodeWatcher:
    """Records in `guard` all that the code can have read from its surroundings."""

    def __init__(self) -> None:
        self.keywords: set[str] = set()
        """Strings by which a function might look something up in its `**kwargs`."""
        self.allowed_builtins: set[Callable] = set()
        """They ask about the world, and the recogniser tries each of their answers."""
        self._survey = _Surroundings(self.allowed_builtins)
        self.guard = self._survey.guard
        self.line = Line.blank()
        """The one that is running."""
        self._trusted: set[int] = set()
        self._frames: set[FrameType] = set()
        self._objection: Unsuitable | None = None

    def trust(self, value: Any) -> None:
        """Its methods and its state are not watched."""
        self._trusted.add(id(value))
        self._survey.leave_out(value)

    def meet(self, value: Any) -> Any:
        """Notes something that the code can reach."""
        with self._insisting():
            self._survey.visit(value)
        return value

    def check_probes(self, name: str) -> None:
        """Of a sample. The real tensor may have attributes that it lacks."""
        for owner, attribute in self.line.probed:
            if owner == name and not hasattr(Tensor, attribute):
                self.refuse(f"it asks a tensor for its {attribute}")

    def refuse(self, reason: str) -> NoReturn:
        with self._insisting():
            raise Unsuitable(reason)

    @contextmanager
    def _insisting(self) -> Iterator[None]:
        """An objection stands even if the code catches it."""
        try:
            yield
        except Unsuitable as objection:
            self._objection = objection
            raise

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._objection = None
        try:
            with tracing(self._on_call):
                yield
        finally:
            self._frames.clear()
            if self._survey.undo_writes():
                self._objection = Unsuitable("it has a side effect: it writes to a global")
            self._survey.guard_keys()
            if self._objection is not None:
                raise self._objection
        self._survey.check_addresses()

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        caller: Any = frame.f_back
        if caller not in self._frames and caller.f_code is not enter.__code__:
            return None
        with self._insisting():
            if not self._is_to_watch(frame):
                return None
            self._frames.add(frame)
            code = frame.f_code
            if code is MODULE_CALL:  # its lines only look for hooks, as a survey does
                self._survey.visit(first_argument(frame))
            if code is MODULE_CALL or code is nn.Module.__call__.__code__:
                return None
            self._survey.mention_code(code)
        if code.co_flags & CO_VARKEYWORDS:
            self.keywords |= {text for text in code.co_consts if isinstance(text, str)}
        return self._on_line

    def _is_to_watch(self, frame: FrameType) -> bool:
        source, first = frame.f_globals.get("__name__", ""), first_argument(frame)
        if is_ours(frame) or source in _UNWATCHED_MODULES or id(first) in self._trusted:
            return False
        if frame.f_code is nn.Module.__getattr__.__code__:
            return False  # a survey knows where it looks
        if issubclass(type(first), nn.Module) and not vars(first):
            return False  # it is being built, as an activation that is looked up by its name
        package = source.partition(".")[0]
        is_tool = package in sys.stdlib_module_names or package == "torch"
        if is_tool and package not in _PURE_MODULES and not source.startswith("torch.nn.modules"):
            raise Unsuitable(f"it calls {source}.{frame.f_code.co_name}")
        return True

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(type(getattr(argument[1], "obj", None)), Tensor):
            self.refuse(f"it asks a tensor for its {argument[1].name}")
        if event == "line":
            with self._insisting():
                self._before_line(frame, lines_of(frame.f_code)[frame.f_lineno])
        return self._on_line

    def _before_line(self, frame: FrameType, line: Line) -> None:
        if {"device", "type"} <= line.attributes:
            raise Unsuitable("it depends on the kind of device")  # and trials run on the CPU
        for operand, name in line.stored:
            self._before_store(frame, operand, name)
        # A proxy has its own identity and class. `Proxy.forward` answers the one exception.
        if line.attributes != {"forward"} and not all(_is_real(frame, x) for x in line.identified):
            raise Unsuitable("it asks for an object's identity, or for its exact class")
        # Wrappers prepare messages with names, and a guard on every name would be a third longer.
        self.line = line._replace(attributes=line.attributes - {"__name__"})
        proxies = [x for x in line.searched if x in frame.f_locals and not _is_real(frame, x)]
        mention_line(frame, self.line, self._survey, proxies)
        self._survey.mention(computed_names(frame))
        for name, _ in line.probed:
            if issubclass(type(frame.f_locals.get(name)), Tensor):
                self.check_probes(name)
        if "super" in line.globals:
            self._survey.visit(first_argument(frame).__class__)

    def _before_store(self, frame: FrameType, operand: str, name: str) -> None:
        owner = frame.f_locals[operand] if _is_real(frame, operand) else None
        state = getattr(owner, "__dict__", None)
        if type(state) is not dict or name not in state:
            raise Unsuitable(f"it has a side effect: {frame.f_code.co_name} sets {name}")
        self._survey.visit(state)  # the code may set it back, and otherwise we do


def _is_real(frame: FrameType, operand: str) -> bool:
    """Whether it is a variable that is set, and holds no proxy."""
    variables = frame.f_locals
    return operand in variables and type(variables[operand]) is variables[operand].__class__
