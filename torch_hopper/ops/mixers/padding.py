"""Parameters and states, in the dense and aligned form that kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.launching import ALIGNMENT


def padded(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """With zeros up to `shape`. It copies only where it must."""
    if tensor is None:
        return None
    is_whole = tensor.shape == tuple(shape)
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
    if is_whole and is_dense and tensor.dtype == dtype:
        return tensor
    copy = (tensor.new_empty if is_whole else tensor.new_zeros)(shape, dtype=dtype)
    copy[tuple(map(slice, tensor.shape))] = tensor
    return copy


def unpadded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse, as a contiguous tensor."""
    if tensor.shape == tuple(shape):
        return tensor
    return tensor[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
