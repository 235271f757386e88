"""Quantisation to 8 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..specs.quantize.kernels import LARGEST, SMALLEST_SCALE
from .gemm import dequantised


def quantize(
    matrix: Tensor, dtype: torch.dtype, block: tuple[int, int], scale_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """`block` is how many rows and columns share a scale; 0 is all of them."""
    matrix, largest = matrix.float().contiguous(), LARGEST[str(dtype).removeprefix("torch.")]
    if matrix.numel() == 0:
        return matrix.to(dtype), matrix.new_full(scale_shape, SMALLEST_SCALE)
    steps = block[0] or matrix.shape[0], block[1] or matrix.shape[1]
    scale = (F.max_pool2d(matrix.abs()[None], steps, ceil_mode=True)[0] / largest).clamp(
        min=SMALLEST_SCALE
    )
    data = dequantised(matrix, 1 / scale, steps).clamp(-largest, largest)
    return (data if dtype.is_floating_point else data.round()).to(dtype), scale.reshape(
        scale_shape
    ).clone()
