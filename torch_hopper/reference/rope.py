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
    has_full_tables: bool = False
    """Whether each element has an entry of its own, and not each pair."""
    is_flat: bool = False
    """Whether a norm is over all of a token's heads, and not over each."""

    def pairs(self, table: Tensor) -> int:
        return table.shape[-1] // (1 + self.has_full_tables)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, how: Settings, is_backward: bool) -> Tensor:
    def halves(start: int) -> tuple[slice, slice]:
        middle, stop = start + pairs, start + 2 * pairs
        if how.interleaved:
            return slice(start, stop, 2), slice(start + 1, stop, 2)
        return slice(start, middle), slice(middle, stop)

    x, pairs = x.to(torch.promote_types(x.dtype, torch.float32)), how.pairs(cos)
    entries = halves(0) if how.has_full_tables else (slice(None),) * 2
    cosines, sines = ([t[..., None, at].to(x.dtype) for at in entries] for t in (cos, sin))
    factors = (sines[1], -sines[0]) if is_backward else (-sines[0], sines[1])
    out, (first, second) = x.clone(), halves(how.start)
    out[..., first] = x[..., first] * cosines[0] + x[..., second] * factors[0]
    out[..., second] = x[..., second] * cosines[1] + x[..., first] * factors[1]
    return out


def _as_rows(x: Tensor, how: Settings) -> Tensor:
    return x.flatten(-2) if how.is_flat else x


def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    if weight is not None:
        rows = norm.forward(_as_rows(x, how), weight, None, False, how.eps, how.weight_offset)
        x = rows.view(x.shape)
    return _rotated(x, cos, sin, how, is_backward=False)


def backward(
    grad_out: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    how: Settings,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the weight. Only a norm reads `x`."""
    gradient = _rotated(grad_out, cos, sin, how, is_backward=True)
    if x is None or weight is None:
        return gradient, None
    rows = _as_rows(gradient, how), _as_rows(x, how)
    of_rows, of_weight, _ = norm.backward(*rows, weight, False, how.eps, how.weight_offset)
    return of_rows.view(x.shape), of_weight
