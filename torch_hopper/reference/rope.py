"""Rotary position embeddings (RoPE), in at least fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import norm


class Settings(NamedTuple):
    interleaved: bool
    eps: float
    weight_offset: float


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    x, pairs = x.to(torch.promote_types(x.dtype, torch.float32)), cos.shape[-1]
    cos, sin = (table.unsqueeze(-2).to(x.dtype) for table in (cos, sin))
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    if weight is not None:
        x = norm.forward(x, weight, None, False, how.eps, how.weight_offset)
    return _rotated(x, cos, sin, how.interleaved)


def backward(
    grad_out: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    how: Settings,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the weight. Only a norm reads `x`."""
    gradient = _rotated(grad_out, cos, -sin, how.interleaved)
    if x is None or weight is None:
        return gradient, None
    return norm.backward(gradient, x, weight, False, how.eps, how.weight_offset)[:2]
