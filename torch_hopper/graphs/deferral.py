"""Runs a block's own `forward` with the calls that we know deferred, and then fuses those.

Such a call gives a `Pending` tensor, which has a shape and a dtype but no values. They all run at
the block's end, and before any other call that needs them to. Each pending tensor that is still
held then becomes the plain tensor that it stood for. So the block's Python runs as it would without
us, with its hooks, branches and side effects, and needs no guard. tapes.py builds on it.
"""

import re
import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from ..runtime.checks import HALVES
from ..runtime.pending import Pending
from . import watch
from .attention import is_wanted
from .multi_head import multi_head_attention, suitable_call
from .programs import Modes
from .reading import functions_named, is_known
from .traces import PLAIN, Trace

_QUERIES = frozenset(
    functions_named(
        "shape dtype device ndim is_cuda is_cpu is_nested layout requires_grad size dim numel len"
        " is_floating_point is_complex"
    )
).union((internals.open_label, internals.close_label))
_REQUIRES_GRAD, *_ = functions_named("requires_grad")
_FACTORIES = frozenset(functions_named("new_empty new_zeros new_ones new_full"))
"""They take only the dtype and the device of their tensor."""
_SDPA = F.scaled_dot_product_attention
"""Where the user has asked for one of its other back ends, it runs while that request holds."""
_WRITES = re.compile(r"[a-z]_$|^__(setitem|iadd|isub|imul|itruediv|ipow)__$")
_HAVE_NATIVE_CALLS: "weakref.WeakSet[type]" = weakref.WeakSet()


class Result(NamedTuple):
    """Stands for a pending tensor that the block returns, which then need not become another."""

    at: int


def _modes(device: str) -> tuple[bool, torch.dtype | None]:
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return torch.is_grad_enabled(), dtype


class Deferral(TorchFunctionMode):
    def __init__(self, device: torch.device, kind: type) -> None:
        super().__init__()
        self._device, self._device_type, self._kind = device, device.type, kind
        self._trace = Trace(device, Modes(*_modes(device.type)))
        self._is_busy = self._is_watching = self._is_entered = False
        self._thread = watch.this_thread()
        self._native_caller: FrameType | None = None
        self._returned: tuple = ()
        """What the `forward` has given, once it has."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = kwargs or {}
        if function in _QUERIES or self._is_busy:
            if self._trace.has_blank and function == _REQUIRES_GRAD and not self._is_busy:
                self._catch_up()
            return function(*args, **keywords)
        if function is F.multi_head_attention_forward:
            return self._multi_head_attention(args, keywords)
        try:
            self._is_busy = True
            watch.pause(self._thread)  # in here, where an interrupt after it finds `resume`
            if is_known(function) and (function is not _SDPA or is_wanted()):
                modes = _modes(self._device_type)
                if modes != self._trace.modes and not self._trace.calls:
                    self._trace = Trace(self._device, Modes(*modes))
                if modes == self._trace.modes:
                    result = self._trace.defer(function, args, keywords)
                    if result is not NotImplemented:
                        return result
            if function in _FACTORIES and type(args[0]) is Pending:
                like = {"dtype": args[0].dtype, "device": self._device}
                args = self._call_now(torch.empty, (0,), like), *args[1:]
            if self._trace.calls and self._trace.may_meet(function, args, keywords):
                writes = args and (_WRITES.search(function.__name__) or keywords.get("inplace"))
                self._catch_up(written=self._trace.keys_of(args[0]) if writes else ())
            if function is Tensor.register_hook:  # the tensor may have got one of its own by now
                function, args = args[0].register_hook, args[1:]
            return self._call_now(function, args, keywords)
        finally:
            self._is_busy = False
            watch.resume(self._thread)

    def _call_now(self, function: Callable, args: tuple, keywords: dict) -> Any:
        return function(*args, **keywords)

    def _run(self, trace: Trace, wanted: Collection[int], written: tuple) -> dict[int, Tensor]:
        return trace.run(wanted, written)

    def _multi_head_attention(self, args: tuple, keywords: dict) -> Any:
        """Its steps are deferred one by one."""
        dtype = _modes(self._device_type)[1] or args[0].dtype
        is_taken = dtype in HALVES or self._device_type == "cpu"
        if is_taken and (call := suitable_call(args, keywords, reads_weights=True)):
            with self:
                return multi_head_attention(call)
        self._catch_up()
        return F.multi_head_attention_forward(*args, **keywords)

    def _catch_up(self, wanted: Collection[int] = (), written: tuple = ()) -> dict[int, Tensor]:
        """Runs the deferred calls, in the modes in which they were made."""
        trace, was_busy = self._trace, self._is_busy
        if not trace.calls:
            return {}
        self._trace, self._is_busy = Trace(self._device, trace.modes), True
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_busy", was_busy)
            if trace.modes != _modes(self._device_type):
                has_gradients, dtype = trace.modes
                stack.enter_context(torch.set_grad_enabled(has_gradients))
                stack.enter_context(torch.autocast(self._device_type, dtype, dtype is not None))
            return self._run(trace, wanted, written)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """A block makes about a thousand events, so the usual ones call nothing."""
        if self._is_busy:
            if frame is self._native_caller and event != "c_call":
                self._native_caller, self._is_busy = None, False
        elif event == "call":
            if id(frame.f_code) not in watch.PLAIN_CODE and watch.needs_plain_calls(frame, self):
                _HAVE_NATIVE_CALLS.add(self._kind)
                self._end()
        elif event == "c_call" and function not in watch.HARMLESS:
            self._before_native_call(frame, function)

    def _before_native_call(self, frame: FrameType, function: Any) -> None:
        if watch.is_harmless(frame, function):
            return
        _HAVE_NATIVE_CALLS.add(self._kind)
        if watch.ends_deferral(function):
            self._end()
        else:
            self._catch_up()
            self._native_caller, self._is_busy = frame, True

    def _end(self, wanted: Collection[int] = ()) -> dict[int, Tensor]:
        self._is_busy = True
        if self._is_watching:
            self._is_watching = False
            sys.setprofile(None)
        if self._is_entered and internals.innermost_function_mode() is self:
            self._is_entered = False
            self.__exit__(None, None, None)
        return self._catch_up(wanted)

    def run(self, forward: Callable, args: tuple, keywords: dict, may_watch: bool) -> Any:
        wanted: list[int] = []
        self._is_entered, self._is_watching = bool(self.__enter__()), may_watch
        if may_watch:
            sys.setprofile(self._on_event)
        try:
            self._returned = (_without_pending(forward(*args, **keywords), wanted),)
        finally:
            values = self._end(wanted)
        return _with_values(self._returned[0], values)


def _without_pending(result: Any, indices: list[int]) -> Any:
    if type(result) is Pending and len(vars(result)) == len(Pending.FACTS):  # nobody has set more
        indices.append(result.hopper_key[1])
        return Result(indices[-1])
    return (
        tuple([_without_pending(x, indices) for x in result]) if type(result) is tuple else result
    )


def _with_values(result: Any, values: dict[int, Tensor]) -> Any:
    if type(result) is Result:
        return values[result.at]
    return tuple([_with_values(x, values) for x in result]) if type(result) is tuple else result


def device_of(args: tuple, keywords: dict[str, Any]) -> torch.device | None:
    """That of a block's first tensor. None if this call of it cannot be deferred."""
    is_within = isinstance(internals.innermost_function_mode(), Deferral)
    for x in () if is_within or internals.is_transformed() else (*args, *keywords.values()):
        if isinstance(x, Tensor):
            return x.device if type(x) in PLAIN and (x.is_cuda or x.is_cpu) else None
    return None


@internals.skipped_by_dynamo
def run_deferred(kind: type, forward: Callable, args: tuple, keywords: dict[str, Any]) -> Any:
    """`forward(*args, **keywords)`, for a block of this class."""
    if (device := device_of(args, keywords)) is None:
        return forward(*args, **keywords)
    # A thread has one profile function. Without ours, a block must be known to need none.
    may_watch = sys.getprofile() is None
    if not may_watch and kind in _HAVE_NATIVE_CALLS:
        return forward(*args, **keywords)
    return Deferral(device, kind).run(forward, args, keywords, may_watch)
