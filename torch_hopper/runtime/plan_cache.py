"""Finds a call's plan by its signature. The oldest are forgotten, so a long run stays small."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from . import driver
from .hardware import green_sms
from .plan import Misfit, Plan, plan_of
from .recorder import ALIGNMENT, Recorder
from .recording import Recording

Make = Callable[[Recording, bool], Plan]
_CAPACITY = 2**15
"""In signatures and their recorded events. Each takes about 2 KB."""
STATE = threading.current_thread, internals.is_deterministic, internals.sm_carveout
"""What a launch depends on beside its arguments and the current GPU. A thread has plans of its
own, as its first calls give it a CUDA context, and as the launcher patches them in place."""


def is_enabled() -> bool:
    return os.environ.get("TORCH_HOPPER_REPLAY") != "0"


class PlanCache:
    def __init__(self) -> None:
        self.plans: dict[tuple, Plan] = {}
        self.latest: dict[tuple, tuple[Callable[..., bool], tuple[Plan, tuple]]] = {}
        """See `function_plans.find`."""
        self._weights: dict[tuple, int] = {}
        """Oldest first. A signature that has come once, and has no plan, weighs 1."""
        self._total, self._lock = 0, threading.Lock()

    def is_second_call(self, key: tuple) -> bool:
        if (weight := self._weights.get(key)) is None:
            self._add(key, None, 1)
        return weight == 1

    def is_opaque(self, key: tuple) -> bool:
        """Whether it has been recorded in vain."""
        return self._weights.get(key, 0) > 1 and key not in self.plans

    def _add(self, key: tuple, plan: Plan | None, weight: int) -> None:
        with self._lock:
            self._total += weight - self._weights.pop(key, 0)
            self._weights[key] = weight
            if plan is not None:
                self.plans[key] = plan
            while self._total > _CAPACITY:
                oldest = next(iter(self._weights))
                self._total -= self._weights.pop(oldest)
                self.plans.pop(oldest, None)
                self.latest.clear()

    def record(
        self, key: tuple, recorder: Recorder, work: Callable[[Recorder], Any], make: Make = plan_of
    ) -> Any:
        """Gives the work's outputs, and keeps its plan if it has one."""
        is_aligned = not misalignments(tensors_in(recorder.inputs))
        outputs, recording = recorder.finish(work(recorder))
        if recording:
            self._add(key, make(recording, is_aligned), 2 + len(recording.events))
        else:
            self._add(key, None, 2)
        return outputs

    def clear(self) -> None:
        with self._lock:
            self.plans.clear()
            self.latest.clear()
            self._weights.clear()
            self._total = 0


CACHE = PlanCache()


def forget_calls() -> None:
    """Makes the next calls choose their kernels again."""
    CACHE.clear()


def run_planned(
    plan: Plan | None, key: tuple, args: Sequence[Any], otherwise: Callable[[tuple], Any]
) -> Any:
    """`plan` is that of `key`. `otherwise` gets the key, with any odd alignment or context."""
    if plan:
        try:
            return plan(args)
        except Misfit:
            pass
    tensors = tensors_in(args)
    key += misalignments(tensors)
    # A green context's handles may pass to another, so its plans are only found here.
    if tensors and (sms := green_sms(tensors[0].device)):
        key += ("SMs", sms)
    if plan := CACHE.plans.get(key):
        try:
            return plan(args)
        except Misfit:
            key += ("context", driver.current_context())
    return plan(args) if (plan := CACHE.plans.get(key)) else otherwise(key)


def signature_function(schema: torch.FunctionSchema) -> Callable[..., tuple]:
    """Takes an op's arguments, and returns what its launch may depend on, but see `Misfit`.

    It is generated, because a loop that asks each argument for its type costs more host time.
    """

    def tensor(x: str) -> str:
        return f"{x}.shape, {x}.stride(), {x}.dtype" + f", {x}.get_device()" * (x != first.name)

    scope: dict[str, Any] = {f"_state{index}": read for index, read in enumerate(STATE)}
    parameters, parts = [], [repr(schema.name), *(f"{name}()" for name in scope)]
    # Without a driver, asking for the current GPU raises.
    first = schema.arguments[0]
    scope |= {"_current": internals.current_gpu, "_stream": internals.current_stream_handle}
    is_list = isinstance(first.type, torch.ListType)
    witness = (
        f"{first.name}[0].get_device() if {first.name} else -1"
        if is_list
        else f"{first.name}.get_device()"
    )
    parts.append(f"(_gpu := ({witness})), _gpu >= 0 and _current(), _gpu >= 0 and _stream(_gpu)")
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        forms = {
            "Tensor": tensor(name),
            "Optional[Tensor]": f"None if {name} is None else ({tensor(name)})",
            "List[Tensor]": f"tuple([({tensor('_item')}) for _item in {name}])",
            "List[int]": f"None if {name} is None else tuple({name})",
            "List[float]": f"None if {name} is None else tuple({name})",
        }
        parameters.append(f"{name}=None")
        parts.append(forms.get(kind, name))
    return eval(f"lambda {', '.join(parameters)}: ({', '.join(parts)})", scope)


def tensors_in(args: Sequence[Any]) -> list[Tensor]:
    items = (item for arg in args for item in (arg if isinstance(arg, (list, tuple)) else (arg,)))
    return [item for item in items if isinstance(item, Tensor)]


def misalignments(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Nothing if all are aligned."""
    offsets = tuple([tensor.data_ptr() % ALIGNMENT for tensor in tensors])
    return offsets if any(offsets) else ()
