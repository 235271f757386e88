"""Brings tensors into the form that kernels take, and launches."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..aot import kernel_list, loader
from ..specs.arguments import packer
from ..specs.base import ITEM_BYTES, Spec
from .op import NoKernel
from .recorder import ALIGNMENT, active_recorder, give_up

_KERNEL_DTYPES = {getattr(torch, name): name for name in (*ITEM_BYTES, "bool")}


def dtype_name(dtype: torch.dtype, accepted: Any = _KERNEL_DTYPES) -> str:
    if dtype not in accepted:
        raise NoKernel(f"torch_hopper: no kernel takes {dtype} here")
    return _KERNEL_DTYPES[dtype]


def launch(spec: Spec, device: torch.device) -> None:
    """With the arguments in its run-time fields, on the device's current stream."""
    if device.type == "meta":
        kernel_list.record(spec)
    elif recorder := active_recorder():
        recorder.run_kernel(spec, loader.load(spec), [_anchor(device), *packer(spec)(spec)])
    else:
        loader.load(spec)(_anchor(device), *packer(spec)(spec))


@cache
def _anchor(device: torch.device) -> Tensor:
    """Tells a kernel its device and stream. It holds no memory."""
    return torch.empty(0, dtype=torch.float32, device=device)


def address(tensor: Tensor | None) -> int:
    """The only way to one, so that a recorder sees it. The caller keeps the tensor alive."""
    if tensor is None:
        return 0
    return recorder.address(tensor) if (recorder := active_recorder()) else tensor.data_ptr()


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """No signature tells that, so a launch that asks has no plan."""
    give_up()
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def is_aligned(tensor: Tensor) -> bool:
    """Whether the last dimension is dense and every row starts on a boundary."""
    *strides, last = tensor.stride()
    bits = 0
    for stride in strides:
        bits |= stride
    return last == 1 and bits * tensor.itemsize % ALIGNMENT == tensor.data_ptr() % ALIGNMENT == 0


def aligned(tensor: Tensor, width: int) -> Tensor:
    """`tensor` with aligned rows, padded with zeros to `width`. It copies only where it must."""
    *sizes, own_width = tensor.shape
    if own_width == width:
        if is_aligned(tensor):
            return tensor
        strides = [0 if size == 1 else s for size, s in zip(sizes, tensor.stride(), strict=False)]
        view = tensor.as_strided(tensor.shape, [*strides, tensor.stride(-1)])
        if is_aligned(view):
            return view
    copy = tensor.new_empty(*sizes, width)
    copy[..., :own_width] = tensor
    if own_width < width:
        copy[..., own_width:] = 0
    return copy


def trimmed(tensor: Tensor, width: int) -> Tensor:
    """The inverse of padding to a width, as a fresh contiguous tensor."""
    if tensor.shape[-1] == width:
        return tensor
    return tensor[..., :width].clone(memory_format=torch.contiguous_format)


def pad_hidden(tensor: Tensor, dim: int, halves: int, more: int) -> Tensor:
    """With zeros after each of the `halves` of a dimension. It has a gradient."""
    by_half = tensor.unflatten(dim, (halves, tensor.shape[dim] // halves))
    padding = (0, 0) * (tensor.dim() - dim - 1) + (0, more)
    return torch.nn.functional.pad(by_half, padding).flatten(dim, dim + 1)
