"""Sees native calls before they are made, as a profiler does: in one thread, while a block runs.

`__torch_function__` misses some that would read a deferred tensor, or change how a deferred call
runs: an autograd function's `apply`, an extension, a switch of the stream, any use of a generator.
So all count, but those that are known to be harmless.
"""

import ctypes
import re
import sys
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_internals import DISPATCHING_MODULES, LASTING_SWITCHES

_LIBRARIES = {*sys.stdlib_module_names, "numpy"}
_OF_TORCH = re.compile(
    r"(?!_?set)(.*_)?(is|are|has|get|len|any)[_A-Z]|.*(torch_function|api_usage|autocast|grad_enab)"
    r"|_set_sdp_"
)
"""Queries, and the switches that a deferred call notes."""
_NATIVE = BuiltinFunctionType, ClassMethodDescriptorType, MethodDescriptorType
_SCRIPTED = torch.jit.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule
_VERDICTS: dict[tuple[Any, str], bool] = {}
HARMLESS: set[Any] = set()
"""Those of the harmless functions that are no methods, and so hold no object."""
PLAIN_CODE: dict[int, CodeType] = {}
"""What is known to need no plain calls, by its identity. A code object's hash is slow."""


def _of_python(name: str, *types: Any) -> Any:
    """From Python's C interface. Before 3.11 there is no pause, which costs only time."""
    if sys.version_info < (3, 11):
        return lambda *_: None
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


this_thread = _of_python("PyThreadState_Get", ctypes.c_void_p)
pause = _of_python("PyThreadState_EnterTracing", None, ctypes.c_void_p)
resume = _of_python("PyThreadState_LeaveTracing", None, ctypes.c_void_p)
"""While our own code runs. Watching that too would add a quarter to the time of noting a block's
calls, and removing the profile function would have Python 3.12 rewrite all the running code."""


def _is_harmless(function: Any) -> bool:
    owner, name, home = function.__self__, function.__name__, function.__module__
    if isinstance(owner, Tensor):
        return name != "as_subclass"
    if isinstance(owner, torch.Generator):  # its state must include the deferred draws
        return False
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
    if _VERDICTS[key] and isinstance(function.__self__, ModuleType | None):
        HARMLESS.add(function)
    return is_harmless(frame, function)


def is_scripted(value: Any) -> bool:
    return issubclass(type(value), _SCRIPTED)


def needs_plain_calls(frame: FrameType, own_mode: TorchFunctionMode) -> bool:
    """Whether it enters another function mode, which would see deferred calls twice, or names
    TorchScript. No profiler is told of a call of that, so the globals of its caller must tell."""
    if (code := frame.f_code) is TorchFunctionMode.__enter__.__code__:
        return frame.f_locals["self"] is not own_mode
    values = [frame.f_globals.get(name) for name in code.co_names]
    homes = [vars(value) for value in values if type(value) is ModuleType]
    values += [home.get(name) for home in homes for name in code.co_names]
    if any(map(is_scripted, values)):
        return True
    PLAIN_CODE[id(code)] = code
    return False


def ends_deferral(function: Any) -> bool:
    """What follows it may be compiled, or run again by a checkpoint, without us."""
    return function.__name__.endswith(LASTING_SWITCHES)
