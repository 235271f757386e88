"""Norms, and the fork at the start of a residual branch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active

_ops = torch.ops.hopper


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    is_centred: bool
    eps: float
    weight_offset: float = 0.0


AnyNorm = Norm | Callable[[Tensor], Tensor]


def normalise(norm: AnyNorm, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(norm, Norm):
        return norm(x)
    weight, bias, is_centred, eps, offset = norm
    if is_centred:
        return _ops.layer_norm.default(x, weight, bias, eps=eps, out_dtype=dtype)
    return _ops.rms_norm.default(x, weight, eps=eps, weight_offset=offset, out_dtype=dtype)


class _Fork(torch.autograd.Function):
    """Gives the norm and `x` itself, so that the norm's kernel adds the two gradients of `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, settings: tuple, dtype: Any
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        ctx.dtypes = [
            t.dtype if t is not None and t.requires_grad else None for t in (weight, bias)
        ]
        return normalise(Norm(weight, bias, *settings), x, dtype), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_stream: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        gradient, _, grad_weight, grad_bias = _ops._norm_backward.default(
            grad_out, grad_stream, x, weight, *ctx.settings, x.dtype, *ctx.dtypes
        )
        return gradient, grad_weight, grad_bias, None, None


def fork(norm: AnyNorm | None, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The branch's input, perhaps in `dtype`, and the `x` to which its output is to be added."""
    if norm is None:
        return x, x
    # `torch.func` takes only functions with `setup_context`, which every eager call would pay for.
    is_recorded = x.requires_grad and torch.is_grad_enabled() and not are_transforms_active()
    if is_recorded and isinstance(norm, Norm):
        settings = norm.is_centred, norm.eps, norm.weight_offset
        return _Fork.apply(x, norm.weight, norm.bias, settings, dtype)
    return normalise(norm, x, dtype), x
