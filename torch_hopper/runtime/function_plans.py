"""Plans of whole functions, which may call several of our ops and of PyTorch's."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from . import plan_cache
from .op import Call, launch_of, prepare_device
from .plan_cache import CACHE, STATE
from .recorder import Recorder

_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_layout, _stride, _device = attrgetter("shape", "dtype"), Tensor.stride, Tensor.get_device
_thread, _is_deterministic, _carveout = STATE


def are_plain(tensors: Sequence[Any]) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


def signature(tensors: Sequence[Tensor]) -> tuple:
    """With the stream, as an autograd node that was recorded runs on the one where it was made."""
    gpu = internals.current_gpu() if tensors[0].is_cuda else None
    device = "cpu" if gpu is None else "cuda"
    return (
        *(_thread(), _is_deterministic(), _carveout(), gpu),
        gpu is not None and internals.current_stream_handle(gpu),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        *map(_layout, tensors),
        *map(_stride, tensors),
        *map(_device, tensors),
    )


def can_record(tensors: Sequence[Tensor]) -> bool:
    device = tensors[0].device
    is_one_device = all(tensor.device == device for tensor in tensors)
    is_taken = device.type == "cpu" or prepare_device(device)
    return is_one_device and is_taken and plan_cache.is_enabled()


def record(key: tuple, tensors: Sequence[Tensor], work: Callable[[Recorder], Any]) -> Any:
    """On the CPU, the plan calls our ops. On a GPU, it holds their kernels."""
    inlined = launch_of if Call.has_kernels_for(tensors[0].device) else lambda _: None
    return CACHE.record(key, Recorder(tensors, tensors[0].device, inlined), work)
