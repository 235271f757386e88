"""Follows one real call line by line, to learn all that its course can have depended on.

It is told of each line before that runs, and so finds the state as it was. It changes nothing, and
interrupts nothing: a call that it objects to goes on as it would have.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable
from operator import is_
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.overrides import handle_torch_function

from .._torch_internals import DISPATCHING_MODULES, MODULE_CALL
from .binding import binding_of
from .conditions import Conditions, Mentions
from .frames import computed_names, first_argument, is_ours, mention_line, tracing
from .lines import Line, lines_of
from .survey import Survey
from .verdicts import Unsuitable

_UNFOLLOWED = {
    id(function.__code__)
    for function in (
        *(handle_torch_function, nn.Module.__getattr__, inspect.unwrap(sdpa_kernel)),
        *(inspect.signature, inspect.Signature.parameters.fget),  # type: ignore[attr-defined]
    )
}


class Witness:
    """Of one call of a module.

    Args:
        reached: what the call's arguments lead to, and their key does not describe.
        known: conditions that hold now. It then makes no survey, and objects to any other line.
    """

    def __init__(self, module: nn.Module, reached: Iterable[Any], known: Conditions | None) -> None:
        self.objection: str | None = None
        roots = {id(root): root for root in reached}
        known = known if known and roots.keys() <= known.mentions.roots.keys() else None
        self._module, self._known, self._tensors = module, known, known and known.tensors(module)
        self._mentions = Mentions.blank(roots) if known is None else known.mentions
        self._frames: dict[FrameType, dict[int, Line]] = {}
        self._made: Survey | None = None if known else self._attempt(Survey, module, self._mentions)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        with tracing(self._on_call):
            self._frames[sys._getframe()] = {}
            try:
                return function(*args, **keywords)
            finally:
                self._frames.clear()
                if sys.gettrace() != self._on_call:
                    self.refuse("a debugger has taken over")

    def refuse(self, reason: str) -> None:
        self.objection = self.objection or reason

    def conditions(self) -> Conditions | None:
        """After the call. None if there is an objection."""
        return self._attempt(self._conditions)

    def _attempt(self, function: Callable, *args: Any) -> Any:
        try:
            return function(*args) if self.objection is None else None
        except Exception as error:  # whatever another library's objects raise
            self.refuse(str(error))
            return None

    def _conditions(self) -> Conditions:
        if self._known is None:
            self._survey().check_unchanged()
            anew = Survey(self._module, self._mentions)
            anew.check_covers(self._survey())
            return anew.conditions()
        now = self._known.tensors(self._module)
        if now is None or not all(map(is_, now, self._tensors or ())):
            raise Unsuitable("it has a side effect")
        return self._known

    def _survey(self) -> Survey:
        if self._made is None:
            raise Unsuitable("it takes a course that is not known")
        return self._made

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if not (frame.f_back in self._frames and self._attempt(self._follows, frame)):
            return None
        self._frames[frame] = lines_of(frame.f_code)
        return self._on_line

    def _follows(self, frame: FrameType) -> bool:
        code, source = frame.f_code, frame.f_globals.get("__name__", "")
        package = source.partition(".")[0]
        if id(code) in _UNFOLLOWED or source in DISPATCHING_MODULES:
            return False
        if source.startswith("namedtuple_"):  # the constructor that `namedtuple` generates
            return False
        if code is binding_of.__code__:
            module, describe = (frame.f_locals[name] for name in code.co_varnames[:2])
            if (type(module), describe) not in self._mentions.described:
                self._survey().mention_description(type(module), describe)
            return False
        if package == "torch_hopper":
            return code.co_name != "__torch_function__"
        is_tool = package in sys.stdlib_module_names or package == "torch"
        is_ours_too = is_tool and is_ours(frame.f_back)
        if is_ours_too and not issubclass(type(first_argument(frame)), nn.Module):
            return False
        if id(code) not in self._mentions.codes:
            self._survey().mention_code(code)
        if code is MODULE_CALL:  # its lines only look for hooks, as a survey does
            frame.f_trace_lines = False
            if self._made is not None:
                self._made.visit(first_argument(frame))
        return True

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._frames.pop(frame, None)  # it would hold its tensors
        elif event == "line":
            self._attempt(self._before_line, frame)
        return self._on_line

    def _before_line(self, frame: FrameType) -> None:
        line = self._frames[frame][frame.f_lineno]
        if (key := (id(line), id(frame.f_globals))) not in self._mentions.lines:
            # A tensor's attributes are looked at only afterwards. contextlib deletes its own.
            if line.deleted and frame.f_globals is not vars(contextlib):
                raise Unsuitable("it deletes an attribute")
            mention_line(frame, line, self._survey())
            self._mentions.lines[key] = line
        if not (names := computed_names(frame)) <= self._mentions.attributes:
            self._survey().mention(names)
