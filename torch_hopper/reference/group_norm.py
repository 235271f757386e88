"""GroupNorm and its gradients, in at least fp32. Images are [batch, channels, pixels]."""

import torch
from torch import Tensor

from .gemm import activate, activation_backward


def _group_means(per_channel: Tensor, groups: int) -> Tensor:
    """Takes [batch, channels, any], and gives [batch, channels, 1]."""
    means = per_channel.unflatten(1, (groups, -1)).mean((2, 3))
    return means.repeat_interleave(per_channel.shape[1] // groups, 1).unsqueeze(-1)


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, activation: str
) -> tuple[Tensor, Tensor]:
    """Also returns the kernels' `COEFFICIENTS`."""
    mean = _group_means(x, groups)
    error = _group_means(x - mean, groups)
    rstd = (_group_means((x - mean - error).square(), groups) + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight[:, None]
    shift = -error * scale if bias is None else bias[:, None] - error * scale
    out = activate(activation, (x - mean) * scale + shift)
    return out, torch.cat([mean, scale, shift, rstd, error], -1).mT


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, groups: int, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    mean, scale, shift, rstd, error = coefficients.mT.split(1, -1)
    if activation != "none":
        grad = activation_backward(activation, grad, (x - mean) * scale + shift)
    normalised, scaled = (x - mean - error) * rstd, grad * scale
    projection = _group_means(scaled * normalised, groups)
    of_x = scaled - _group_means(scaled, groups) - normalised * projection
    return of_x, (grad * normalised).sum((0, 2)), grad.sum((0, 2))
