"""Gradients of the norms. Autocast leaves them alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.norm.norm import (
    AddLayerNorm,
    AddRmsNorm,
    LayerNorm,
    Norm,
    NormBackward,
    RmsNorm,
    settings_of,
)
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save_with_residual(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.set_materialize_grads(False)
    ctx.input_dtype = args[0].dtype
    return outputs[1], *args[2:]


def _backward(
    call: type[Norm], ctx: Context, grad_out: Tensor | None, grad_residual_out: Tensor | None = None
) -> tuple:
    saved: list[Any] = [*ctx.saved_tensors, None, None]
    source, weight, bias = saved[:3]
    input_dtype = ctx.input_dtype if call.has_residual else None
    if grad_out is None:
        grad_out = torch.zeros_like(source, dtype=ctx.options.get("out_dtype") or input_dtype)
    pairs = zip((weight, bias), needs_of(ctx)[1 + call.has_residual :], strict=False)
    dtypes = [parameter.dtype if needs else None for parameter, needs in pairs]
    gradient, copy, *parameter_gradients = NormBackward.op(
        grad_out,
        grad_residual_out,
        source,
        weight,
        *settings_of(call.centred, **ctx.options),
        input_dtype,
        *dtypes,
    )
    if not call.has_residual:
        return gradient, *parameter_gradients
    return gradient if copy is None else copy, gradient, *parameter_gradients


for _call in (RmsNorm, LayerNorm, AddRmsNorm, AddLayerNorm):
    register_gradient(
        _call, _save_with_residual if _call.has_residual else None, partial(_backward, _call)
    )
register_no_gradient(NormBackward)
