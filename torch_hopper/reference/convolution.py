"""The short causal convolution on dense sequences. All tensors have one dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _convolved(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The state's rows followed by those of `x`, and the activation's input."""
    rows, total = torch.cat([state.mT, x], 1), bias.expand_as(x)
    for first, tap in enumerate(weight.unbind(1)):
        total = total + rows[:, first : first + x.shape[1]] * tap
    return rows, total


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    rows, total = _convolved(x, weight, bias, state)
    return F.silu(total) if activation == "silu" else total, rows[:, x.shape[1] :].mT


def backward(
    grad: Tensor,
    grad_final_state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, the weight, the bias and the state."""
    (rows, total), length, lag = _convolved(x, weight, bias, state), x.shape[1], state.shape[2]
    if activation == "silu":
        grad = grad * total.sigmoid() * (1 + total * (-total).sigmoid())
    of_rows, of_taps = torch.cat([torch.zeros_like(x), grad_final_state.mT], 1), []
    for first, tap in enumerate(weight.unbind(1)):
        of_rows[:, first : first + length] += grad * tap
        of_taps.append((grad * rows[:, first : first + length]).sum((0, 1)))
    return of_rows[:, lag:], torch.stack(of_taps, 1), grad.sum((0, 1)), of_rows[:, :lag].mT
