"""The norm at the start of a residual branch."""

from typing import Any

import torch
from torch import Tensor

from ..nn.modules import LayerNorm, RMSNorm
from .linears import is_bare, is_plain

_ops = torch.ops.hopper


def is_ours(norm: Any, kind: Any = (RMSNorm, LayerNorm)) -> bool:
    """Whether an op can do its work from its weight, its epsilon and its offset."""
    if not (isinstance(norm, kind) and len(norm.normalized_shape) == 1 and is_bare(norm)):
        return False
    weight, forward = norm.weight, type(norm).forward
    is_unchanged = forward is RMSNorm.forward or forward is LayerNorm.forward
    return is_unchanged and weight is not None and is_plain(weight) and norm.eps is not None


def _normalise(x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple) -> Tensor:
    centred, eps, offset, dtype = settings
    if centred:
        return _ops.layer_norm.default(x, weight, bias, eps=eps, out_dtype=dtype)
    return _ops.rms_norm.default(x, weight, eps=eps, weight_offset=offset, out_dtype=dtype)


class _Fork(torch.autograd.Function):
    """Gives the norm and `x` itself, so that the norm's kernel adds the two gradients of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.settings = settings[:3]
        ctx.dtypes = [
            t.dtype if t is not None and t.requires_grad else None for t in (weight, bias)
        ]
        return _normalise(x, weight, bias, settings), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_stream: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        gradient, _, grad_weight, grad_bias = _ops._norm_backward.default(
            grad_out, grad_stream, x, weight, *ctx.settings, x.dtype, *ctx.dtypes
        )
        return gradient, grad_weight, grad_bias, None


def fork(norm: Any, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The branch's input, perhaps in `dtype`, and the `x` to which its output is to be added."""
    if not is_ours(norm):
        return norm(x), x
    centred = isinstance(norm, LayerNorm)
    settings = centred, norm.eps, 0.0 if centred else norm.weight_offset, dtype
    arguments: tuple = x, norm.weight, norm.bias if centred else None, settings
    if x.requires_grad and torch.is_grad_enabled():
        return _Fork.apply(*arguments)
    return _normalise(*arguments), x
