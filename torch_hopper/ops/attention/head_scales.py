"""The scales of 8-bit attention: fp32, one in all or one for each sequence and K/V head."""

import torch
from torch import Tensor

from ...runtime.checks import check_tensor
from ...runtime.launching import address
from ...specs.attention.kernels import HeadScales
from .inputs import AttentionInputs


def check_scales(inputs: AttentionInputs, **scales: Tensor | None) -> None:
    for name, scale in scales.items():
        if scale is not None:
            shape = None if scale.numel() == 1 else (inputs.sequences, inputs.k.shape[-2])
            check_tensor(name, scale, inputs.device, (torch.float32,), shape)


def described(scale: Tensor | None) -> HeadScales:
    if scale is None or scale.numel() <= 1:
        return HeadScales(address(scale))
    return HeadScales(address(scale), *scale.stride())


def factors(scale: Tensor | None, like: Tensor, sequences: slice | Tensor) -> Tensor | float:
    """Broadcastable to `like`, which is [these sequences, ..., heads, head_dim]."""
    if scale is None or like.numel() == 0 or scale.numel() == 0:
        return 1.0
    if scale.numel() == 1:
        return scale.reshape(())
    by_head = scale[sequences].repeat_interleave(like.shape[-2] // scale.shape[1], 1).unsqueeze(2)
    return by_head.unsqueeze(1) if like.dim() == 4 else by_head


def dequantised(rows: Tensor, scale: Tensor | None, sequences: slice | Tensor) -> Tensor:
    return rows.float() * factors(scale, rows, sequences) if rows.itemsize == 1 else rows
