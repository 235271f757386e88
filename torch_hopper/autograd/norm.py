"""Gradients of the norms. Autocast leaves them alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.norm import AddLayerNorm, AddRmsNorm, LayerNorm, Norm, NormBackward, RmsNorm, settings_of
from .registry import Context, register_gradient, register_no_gradient


def _save(
    call: type[Norm], ctx: Context, args: tuple, options: dict[str, Any], outputs: Any
) -> None:
    weight, bias = (*args[1 + call.has_residual :], None)[:2]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1] if call.has_residual else args[0], weight)
    ctx.settings = settings_of(call.centred, **options)
    ctx.out_dtype = options.get("out_dtype") or args[0].dtype
    ctx.input_dtype = args[0].dtype if call.has_residual else None
    ctx.parameter_dtypes = [
        p.dtype if p is not None and p.requires_grad else None for p in (weight, bias)
    ]


def _backward(
    ctx: Context, grad_out: Tensor | None, grad_residual_out: Tensor | None = None
) -> tuple:
    source, weight = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(source, dtype=ctx.out_dtype)
    gradient, copy, *parameter_gradients = NormBackward.op(
        grad_out,
        grad_residual_out,
        source,
        weight,
        *ctx.settings,
        ctx.input_dtype,
        *ctx.parameter_dtypes,
    )
    if ctx.input_dtype is None:
        return gradient, *parameter_gradients
    return gradient if copy is None else copy, gradient, *parameter_gradients


for _call in (RmsNorm, LayerNorm, AddRmsNorm, AddLayerNorm):
    register_gradient(_call, partial(_save, _call), _backward)
register_no_gradient(NormBackward)
