"""Registers an op, and decides what runs on each device."""

import threading
import warnings
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._torch_internals import current_gpu, schema_of, shorten_inductor_messages, tree_map_only
from ..aot.kernel_list import recording
from . import plan_cache
from .declarations import LIBRARY, Op
from .hardware import is_hopper
from .plan import Misfit
from .plan_cache import CACHE, run_planned, signature_function, tensors_in
from .recorder import Recorder
from .recording import mapped

_LAUNCHES: dict[Any, Callable[..., Any]] = {}
launch_of = _LAUNCHES.get
"""For one of our ops, what takes its arguments and launches its kernels."""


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
        cls.signature = signature_function(schema_of(cls.op))
        cls.run_kernels = _planned(cls)
        _LAUNCHES[cls.op] = lambda *args, **options: cls(*args, **options).launch()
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

    @staticmethod
    def has_kernels_for(device: torch.device) -> bool:
        return device.type == "cuda" and is_hopper(device.index)

    @classmethod
    def plan_and_run(cls, args: tuple, options: dict[str, Any], key: tuple) -> Any:
        """Recording costs another call, so it waits until a signature has come back."""
        call = cls(*args, **options)
        if not cls.has_kernels_for(device := call.device):
            return cls.run_reference(args, options)
        if device.type == "cuda" and not prepare_device(device):
            with torch.cuda.device(device):
                return call.launch()
        if not (CACHE.is_second_call(key) and plan_cache.is_enabled()):
            return call.launch()

        def work(recorder: Recorder) -> Any:
            inputs = iter(tensors_in(recorder.inputs))
            aliases = mapped(args, Tensor, lambda _: next(inputs))
            return recorder.launching(_LAUNCHES[cls.op], aliases, options)

        flat = tensors_in(args) if _takes_lists(cls.op) else args
        return CACHE.record(key, Recorder(flat, device), work)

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


@cache
def _takes_lists(op: Any) -> bool:
    return any(str(argument.type) == "List[Tensor]" for argument in schema_of(op).arguments)


def _planned(call: type[Call]) -> Callable[[tuple, dict[str, Any]], Any]:
    """A closure, as it finds its names sooner than a method does."""
    signature, plan_for, takes_lists = call.signature, CACHE.plans.get, _takes_lists(call.op)

    def run_kernels(args: tuple, options: dict[str, Any]) -> Any:
        # Passing on even an empty dict takes a quarter of a microsecond.
        key = signature(*args, **options) if options else signature(*args)
        flat = tensors_in(args) if takes_lists else args
        if plan := plan_for(key):
            try:
                return plan(flat)
            except Misfit:
                pass
        return run_planned(None, key, flat, partial(call.plan_and_run, args, options))

    return run_kernels


def prepare_device(device: torch.device) -> bool:
    """Whether it is a Hopper GPU and the current one. If so, this thread can now launch on it."""
    is_ready = Call.has_kernels_for(device) and device.index == current_gpu()
    if is_ready:
        _bind_context(threading.current_thread(), device.index)
    return is_ready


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
