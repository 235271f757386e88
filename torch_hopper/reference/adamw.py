"""AdamW's step on one weight. It rounds once, and never reads a value on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .dropout import philox
from .gemm import widened


class Settings(NamedTuple):
    """Each tensor has one element, and lies on the weight's device."""

    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    maximize: bool
    max_grad_norm: float | None
    stochastic_rounding: bool
    grad_scale: Tensor | None
    found_inf: Tensor | None

    @property
    def log_betas(self) -> list[float]:
        return [math.log(beta) if beta else -math.inf for beta in self.betas]


def unscaled(grad: Tensor, settings: Settings) -> Tensor:
    return widened(grad) if settings.grad_scale is None else widened(grad) / settings.grad_scale


def _rounded_stochastically(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale lines fp16's subnormal numbers up with those of fp32."""
    dropped, scale = (16, 1.0) if dtype == torch.bfloat16 else (13, 2.0**112)
    bits = (values / scale).view(torch.int32) + (noise % 2**dropped).int() & -(2**dropped)
    return torch.where(values.isfinite(), bits.view(torch.float32) * scale, values)


def update(
    tensors: tuple[Tensor, ...], key: int, settings: Settings, grad_norm: Tensor | None
) -> None:
    """`tensors` is the weight, its gradient, both moments, and this step's number."""
    weight, grad, exp_avg, exp_avg_sq, step = tensors
    (beta1, beta2), lr, grad = settings.betas, settings.lr, unscaled(grad, settings)
    if grad_norm is not None and settings.max_grad_norm is not None:
        grad = grad * (settings.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1.0)
    mean = beta1 * widened(exp_avg) + (1 - beta1) * (-grad if settings.maximize else grad)
    square = beta2 * widened(exp_avg_sq) + (1 - beta2) * grad * grad
    first, second = (-(step.to(grad.dtype) * log).expm1() for log in settings.log_betas)
    direction = mean / first / (square.sqrt() / second.sqrt() + settings.eps)
    moved = widened(weight) - lr * (settings.weight_decay * widened(weight) + direction)
    results = [moved, mean, square]
    if settings.stochastic_rounding and weight.itemsize == 2:
        places = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
        salt = step.view(torch.int32) ^ places >> 32
        words = philox(places % 2**32, salt, torch.full_like(step, key, dtype=torch.int64))
        pairs = zip(results, (words[0], words[0] >> 16, words[1]), strict=True)
        results = [_rounded_stochastically(*pair, weight.dtype) for pair in pairs]
    for target, result in zip((weight, exp_avg, exp_avg_sq), results, strict=True):
        skips = settings.found_inf
        target.copy_(result if skips is None else torch.where(skips != 0, target, result))
