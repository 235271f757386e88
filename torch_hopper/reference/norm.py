"""RMSNorm and LayerNorm, in at least fp32."""

import torch
from torch import Tensor


def _normalised(source: Tensor, centred: bool, eps: float) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the factor that made them so."""
    values = source.contiguous().to(torch.promote_types(source.dtype, torch.float32))
    for _ in range(2 * centred):  # the second time removes the first mean's rounding
        values = values - values.mean(-1, keepdim=True)
    scale = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    return values * scale, scale


def _weighted(rows: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return rows if weight is None else rows * (weight.to(rows.dtype) + offset)


def forward(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    eps: float,
    offset: float,
) -> Tensor:
    out = _weighted(_normalised(source, centred, eps)[0], weight, offset)
    return out if bias is None else out + bias


def backward(
    grad_out: Tensor,
    source: Tensor,
    weight: Tensor | None,
    centred: bool,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the source, the weight and the bias."""
    normalised, scale = _normalised(source, centred, eps)
    grad_out = grad_out.contiguous().to(normalised.dtype)
    gradient = _weighted(grad_out, weight, offset)
    projection = (gradient * normalised).mean(-1, keepdim=True)
    if centred:
        gradient = gradient - gradient.mean(-1, keepdim=True)
    sums = (
        terms.reshape(-1, source.shape[-1]).sum(0) for terms in (grad_out * normalised, grad_out)
    )
    return (gradient - normalised * projection) * scale, next(sums), next(sums)
