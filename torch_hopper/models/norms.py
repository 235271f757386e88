"""The norm at the start of a residual branch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..nn.adopted_norms import AdoptedNorm, NormSettings, norm_settings
from ..nn.modules import LayerNorm, RMSNorm, has_stock_code
from ..recognition.attributes import original_class, runs_as_recognised
from ..recognition.guards import Guard
from .linears import is_plain

_ops = torch.ops.hopper


class Norm(NamedTuple):
    """A child in the place of a norm, as it is now."""

    module: Any
    settings: NormSettings | None
    """None if `module` must be called."""


def describe(module: Any, guard: Guard) -> Norm:
    kind = guard.kind(module)
    if not (issubclass(kind, RMSNorm | LayerNorm) and runs_as_recognised(module, guard)):
        return Norm(module, None)
    if issubclass(kind, AdoptedNorm):
        return Norm(module, norm_settings(module, guard))
    eps, is_centred = guard.read(module, "eps"), issubclass(kind, LayerNorm)
    is_usual = len(guard.read(module, "normalized_shape")) == 1 and isinstance(eps, int | float)
    if not (is_usual and has_stock_code(original_class(module), guard)):
        return Norm(module, None)
    offset = 0.0 if is_centred else guard.read(module, "weight_offset")
    return Norm(module, NormSettings(is_centred, eps, offset, is_centred))


def weight_of(norm: Norm) -> Tensor | None:
    """None if the module must be called."""
    weight = None if norm.settings is None else norm.module.weight
    return weight if is_plain(weight) else None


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


def fork(norm: Norm, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The branch's input, perhaps in `dtype`, and the `x` to which its output is to be added."""
    (module, settings), weight = norm, weight_of(norm)
    if settings is None or weight is None:
        return module(x), x
    arguments: tuple = x, weight, module.bias if settings.has_bias else None, (*settings[:3], dtype)
    # `torch.func` takes only functions with `setup_context`, which every eager call would pay for.
    if x.requires_grad and torch.is_grad_enabled() and not are_transforms_active():
        return _Fork.apply(*arguments)
    return _normalise(*arguments), x
