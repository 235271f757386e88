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


def modulated_backward(
    grad_out: Tensor, source: Tensor, weight: Tensor, centred: bool, eps: float, offset: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`backward` for [samples, rows, width], where each sample has a row of the weight."""
    gradient = backward(grad_out, source, weight[:, None], centred, eps, offset)[0]
    grad_out = grad_out.contiguous().to(gradient.dtype)
    return gradient, (grad_out * _normalised(source, centred, eps)[0]).sum(1), grad_out.sum(1)


def _activated(gate: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The activation, and its derivative."""
    gate = gate.contiguous().to(torch.promote_types(gate.dtype, torch.float32))
    sigmoid = gate.sigmoid()
    slope = sigmoid * (-gate).sigmoid()
    return (sigmoid, slope) if activation == "sigmoid" else (gate * sigmoid, sigmoid + gate * slope)


def gated_forward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, gate_first: bool
) -> Tensor:
    """The last two dimensions are the groups and their elements."""
    factor, _ = _activated(gate, activation)
    out = forward(x * factor if gate_first else x, weight, None, False, eps, 0.0)
    return out if gate_first else out * factor


def gated_backward(
    grad_out: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    activation: str,
    gate_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the gate and the weight."""
    factor, slope = _activated(gate, activation)
    source, incoming = (x * factor, grad_out) if gate_first else (x, grad_out * factor)
    of_source = backward(incoming, source, weight, False, eps, 0.0)[0]
    normalised = _normalised(source, False, eps)[0]
    of_weight = (incoming * normalised).reshape(-1, *weight.shape).sum(0)
    if gate_first:
        return of_source * factor, of_source * x * slope, of_weight
    return of_source, grad_out * _weighted(normalised, weight, 0.0) * slope, of_weight
