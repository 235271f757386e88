"""Follows running frames, and tells a survey what each is about to read."""

import builtins
import gc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.util import resolve_name
from types import BuiltinFunctionType, FrameType
from typing import Any

from .guards import MISSING
from .lines import BY_NAME, Line
from .survey import Survey
from .verdicts import Unsuitable

_LOOKUPS = "__getattr__", "__getattribute__"
"""These may compute a name. All strings in their variables count as mentioned."""
_UNNAMED = {
    *("__dict__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__", "__globals__"),
    *("__subclasses__", "__closure__", "__reduce_ex__", "__getstate__", "__traceback__"),
    *("format", "format_map"),
}
"""They lead to attributes that no line names."""


@contextmanager
def tracing(on_call: Callable) -> Iterator[None]:
    """In this thread. A debugger that takes over meanwhile keeps its place."""
    before, collects = sys.gettrace(), gc.isenabled()
    try:
        gc.disable()  # the finalisers that it runs would pass for a part of the call
        sys.settrace(on_call)
        yield
    finally:
        if sys.gettrace() in (on_call, None):
            sys.settrace(before)
        if collects:
            gc.enable()


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], MISSING) if code.co_argcount else MISSING


def is_ours(frame: Any) -> bool:
    """Our code is trusted to depend only on the attributes that it names."""
    return frame.f_globals.get("__name__", "").partition(".")[0] == "torch_hopper"


def computed_names(frame: FrameType) -> set[str]:
    """They may be others each time that a line runs."""
    is_lookup = frame.f_code.co_name in _LOOKUPS
    return {x for x in frame.f_locals.values() if type(x) is str} if is_lookup else set()


def mention_line(
    frame: FrameType, line: Line, survey: Survey, watched: Collection[str] = ()
) -> None:
    """`watched` are variables whose objects report each attribute that is read."""
    if is_ours(frame) or (frame.f_code.co_name in _LOOKUPS and not line.nested):
        survey.mention(line.strings)
    elif line.searched.difference(watched) or not _UNNAMED.isdisjoint(line.attributes):
        raise Unsuitable("it reads attributes without naming them")
    survey.mention(line.attributes - _UNNAMED)
    if not is_ours(frame):
        _mention_globals(frame, line, survey)


def _mention_globals(frame: FrameType, line: Line, survey: Survey) -> None:
    scope = frame.f_globals
    for name in line.globals:
        survey.mention_global(scope, name)
        builtin = None if name in scope or name in BY_NAME else getattr(builtins, name, None)
        if type(builtin) is BuiltinFunctionType:
            survey.check_function(builtin)
    for name in line.imports:
        whole = resolve_name(name, scope.get("__package__"))
        for imported in (whole.partition(".")[0], whole):
            survey.mention_root(sys.modules[imported])
