"""Sees native calls before they are made, as a profiler does.

`__torch_function__` misses some that would read a deferred tensor, or change how a deferred call
runs: an autograd function's `apply`, an extension, a switch of the stream or of the generator. So
all count, but those that are known to be harmless.
"""

import ctypes
import re
import sys
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, ClassMethodDescriptorType, FrameType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import DISPATCHING_MODULES, LASTING_SWITCHES

_LIBRARIES = {*sys.stdlib_module_names, "numpy"}
_OF_TORCH = re.compile(
    r"(?!_?set)(.*_)?(is|are|has|get|len|any)[_A-Z]|.*(torch_function|api_usage|autocast|grad_enab)"
)
"""Queries, and the switches that a deferred call notes."""
_NATIVE = BuiltinFunctionType, ClassMethodDescriptorType, MethodDescriptorType
_VERDICTS: dict[tuple[Any, str], bool] = {}


def _of_python(name: str, *types: Any) -> Any:
    """From Python's C interface. Before 3.11 there is no pause, which costs only time."""
    if sys.version_info < (3, 11):
        return lambda *_: None
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


this_thread = _of_python("PyThreadState_Get", ctypes.c_void_p)
pause = _of_python("PyThreadState_EnterTracing", None, ctypes.c_void_p)
resume = _of_python("PyThreadState_LeaveTracing", None, ctypes.c_void_p)
"""Removing the profile function instead would have Python 3.12 rewrite all the running code."""


@cache
def show_torchscript() -> None:
    """No profiler is told of a call of an object, so a Python function now makes that call."""
    kinds: Any = torch.jit.ScriptFunction, torch.ScriptMethod
    for kind in kinds:
        kind.__call__ = _through_python(kind.__call__.__func__)


def _through_python(native: Callable) -> Callable:
    def call(*args: Any, **keywords: Any) -> Any:
        return native(*args, **keywords)

    return call


def _is_harmless(function: Any) -> bool:
    owner, name, home = function.__self__, function.__name__, function.__module__
    if isinstance(owner, Tensor):
        return name != "as_subclass"
    if home in DISPATCHING_MODULES or function.__qualname__.split(".")[0] in DISPATCHING_MODULES:
        return True
    if home is None:  # a method, which counts by the class that defines it
        kinds = *(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__
        homes = (kind.__module__ for kind in kinds if isinstance(vars(kind).get(name), _NATIVE))
        home = next(homes, "")
    package = home.partition(".")[0]
    return _OF_TORCH.match(name) is not None if package == "torch" else package in _LIBRARIES


def is_harmless(frame: FrameType, function: Any) -> bool:
    """For a native function that this frame is about to call."""
    key = function.__module__, function.__qualname__
    try:
        return _VERDICTS[key] or frame.f_globals.get("__name__") in DISPATCHING_MODULES
    except KeyError:
        _VERDICTS[key] = _is_harmless(function)
    return is_harmless(frame, function)


def ends_deferral(function: Any) -> bool:
    """What follows it may be compiled, or run again by a checkpoint, without us."""
    return function.__name__.endswith(LASTING_SWITCHES)
