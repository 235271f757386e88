"""Plans of whole functions, which may call several of our ops and of PyTorch's."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from . import driver, plan_cache
from .op import Call, launch_of, prepare_device
from .plan import Plan, plan_of
from .plan_cache import CACHE, STATE, Make
from .recorder import Recorder

_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_layout = attrgetter("shape", "dtype", "requires_grad")
_stride, _device = Tensor.stride, Tensor.get_device
_thread, _is_deterministic, _carveout = STATE


def are_plain(tensors: Sequence[Any]) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


def _state(witness: Tensor) -> tuple:
    """With the stream, as an autograd node that was recorded runs on the one where it was made."""
    gpu = internals.current_gpu() if witness.is_cuda else None
    device = "cpu" if gpu is None else "cuda"
    return (
        *(_thread(), _is_deterministic(), _carveout(), gpu),
        gpu is not None and internals.current_stream_handle(gpu),
        gpu is not None and driver.current_context(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )


def signature(tensors: Sequence[Tensor]) -> tuple:
    layouts = *map(_layout, tensors), *map(_stride, tensors), *map(_device, tensors)
    return _state(tensors[0]), layouts


def find(work: tuple, tensors: Sequence[Any]) -> tuple[Plan | None, tuple] | None:
    """The plan for some work on these, if there is one, and its key. None unless all are plain.

    One layer after another brings the same signature, so the last one is tried first, in C++.
    """
    head = work, len(tensors), _state(tensors[0])
    if (latest := CACHE.latest.get(head)) and latest[0](*tensors):
        return latest[1]
    if not are_plain(tensors):
        return None
    key = work, signature(tensors)
    if (plan := CACHE.plans.get(key)) is not None:
        CACHE.latest[head] = internals.layout_guard(*tensors), (plan, key)
    return plan, key


def can_record(tensors: Sequence[Tensor]) -> bool:
    device = tensors[0].device
    is_one_device = all(tensor.device == device for tensor in tensors)
    is_taken = device.type == "cpu" or prepare_device(device)
    return is_one_device and is_taken and plan_cache.is_enabled()


def record(
    key: tuple, tensors: Sequence[Tensor], work: Callable[[Recorder], Any], make: Make = plan_of
) -> Any:
    """On the CPU, the plan calls our ops. On a GPU, it holds their kernels."""
    inlined = launch_of if Call.has_kernels_for(tensors[0].device) else lambda _: None
    return CACHE.record(key, Recorder(tensors, tensors[0].device, inlined), work, make)
