"""Rotary position embeddings (RoPE), in at least fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import norm


class Settings(NamedTuple):
    interleaved: bool
    eps: float
    weight_offset: float
    start: int = 0
    """The first element of a head that rotates."""


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, how: Settings) -> Tensor:
    x, pairs = x.to(torch.promote_types(x.dtype, torch.float32)), cos.shape[-1]
    cos, sin = (table.unsqueeze(-2).to(x.dtype) for table in (cos, sin))
    start, middle, stop = how.start, how.start + pairs, how.start + 2 * pairs
    first = slice(start, stop, 2) if how.interleaved else slice(start, middle)
    second = slice(start + 1, stop, 2) if how.interleaved else slice(middle, stop)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    if weight is not None:
        x = norm.forward(x, weight, None, False, how.eps, how.weight_offset)
    return _rotated(x, cos, sin, how)


def backward(
    grad_out: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    how: Settings,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the weight. Only a norm reads `x`."""
    gradient = _rotated(grad_out, cos, -sin, how)
    if x is None or weight is None:
        return gradient, None
    return norm.backward(gradient, x, weight, False, how.eps, how.weight_offset)[:2]
