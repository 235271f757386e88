"""Registers an op, and decides what runs on each device."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._torch_internals import current_gpu, schema_of, shorten_inductor_messages, tree_map_only
from ..aot.kernel_list import recording
from . import replay
from .declarations import LIBRARY, Op
from .hardware import is_hopper

_TRACED_CALL = 4
"""Tracing costs some ten calls, so it waits until a signature has come back."""
_REMEMBERED_SIGNATURES = 4096
_calls: Counter[tuple] = Counter()
_replays: dict[tuple, Callable | None] = {}


def forget_calls() -> None:
    """Makes the next calls choose their kernels again."""
    _calls.clear()
    _replays.clear()


class Call(Op):
    """One call of an op that has kernels.

    Its constructor takes the op's arguments and checks them, on every device. The dispatcher
    leaves out arguments that have their default, so the constructor repeats the defaults.
    """

    signature: ClassVar[Callable[..., tuple]]
    run_kernels: ClassVar[Callable[[tuple, dict[str, Any]], Any]]
    device: torch.device

    def __init_subclass__(cls, schema: str = "") -> None:
        if not schema:
            return
        super().__init_subclass__(schema)
        cls.signature = replay.signature_function(schema_of(cls.op))
        cls.run_kernels = _replaying(cls)
        LIBRARY.impl(cls.op, cls.on_cuda, "CUDA")
        LIBRARY.impl(cls.op, cls.on_other_devices, "CompositeExplicitAutograd")
        torch.library.register_fake(cls.op, cls.fake, lib=LIBRARY)

    def allocate(self) -> Any:
        """The outputs, uninitialised."""
        raise NotImplementedError

    def reference(self) -> Any:
        """The outputs, by plain PyTorch."""
        raise NotImplementedError

    def launch(self) -> Any:
        """The outputs, by our kernels. On meta tensors, it only records which those are."""
        raise NotImplementedError

    @classmethod
    def on_cuda(cls, *args: Any, **options: Any) -> Any:
        return cls.run_kernels(args, options)

    @classmethod
    def on_other_devices(cls, *args: Any, **options: Any) -> Any:
        return cls.run_reference(args, options)

    @classmethod
    def plan_and_run(cls, key: tuple, args: tuple, options: dict[str, Any]) -> Any:
        """For a signature that has no replay at this alignment, it checks, plans and launches."""
        if any(offsets := replay.misalignments(args)):
            key += offsets
            if replayed := _replays.get(key):
                return replayed(args)
        call = cls(*args, **options)
        if call.device.type == "cuda":
            index = call.device.index
            if not is_hopper(index):
                return cls.run_reference(args, options)
            if index != current_gpu():
                with torch.cuda.device(index):
                    return call.launch()
            _bind_context(threading.current_thread(), index)
        if len(_calls) > _REMEMBERED_SIGNATURES:
            forget_calls()
        _calls[key] += 1
        if _calls[key] != _TRACED_CALL or not replay.is_enabled():
            return call.launch()
        with replay.Trace(args) as trace:
            outputs = cls(*trace.inputs, **options).launch()
        _replays[key] = trace.finish(outputs)
        return outputs

    @classmethod
    def run_reference(cls, args: tuple, options: dict[str, Any]) -> Any:
        call = cls(*args, **options)
        if call.device.type != "cpu":
            _warn_once(call.device)
        _record(cls, args, options)
        with torch.autocast(call.device.type, enabled=False):
            return call.reference()

    @classmethod
    def fake(cls, *args: Any, **options: Any) -> Any:
        shorten_inductor_messages()
        call = cls(*args, **options)
        if call.device.type == "meta":
            _record(cls, args, options)
        return call.allocate()


class Composed(Call):
    """An op whose steps are ops of their own."""

    def composed(self, run: Callable[[Call], Any]) -> Any:
        """`run` gives the outputs of a step."""
        raise NotImplementedError

    def allocate(self) -> Any:
        return self.composed(lambda step: step.allocate())

    def reference(self) -> Any:
        return self.composed(lambda step: step.reference())

    def launch(self) -> Any:
        return self.composed(lambda step: step.launch())


class NoKernel(ValueError):
    """Raised by `launch` for a dtype that only the reference takes."""


def _replaying(call: type[Call]) -> Callable[[tuple, dict[str, Any]], Any]:
    """A closure, as it finds its names sooner than a method does."""
    signature, replay_of = call.signature, _replays.get

    def run_kernels(args: tuple, options: dict[str, Any]) -> Any:
        # Passing on even an empty dict takes a quarter of a microsecond.
        key = signature(*args, **options) if options else signature(*args)
        if replayed := replay_of(key):
            try:
                return replayed(args)
            except replay.Misaligned:
                pass
        return call.plan_and_run(key, args, options)

    return run_kernels


def _record(call_type: Callable[..., Call], args: tuple, options: dict[str, Any]) -> None:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if recording():
        try:
            call_type(*tree_map_only(Tensor, on_meta, args), **options).launch()
        except NoKernel:
            return


@lru_cache(maxsize=256)
def _bind_context(_thread: threading.Thread, index: int) -> None:
    """Encoding a TMA descriptor needs a context, which a new thread does not have yet."""
    torch.cuda.set_device(index)


@cache
def _warn_once(device: torch.device) -> None:
    message = f"torch_hopper: {device} is not a Hopper GPU, so the slow PyTorch reference runs"
    warnings.warn(message, stacklevel=2)
