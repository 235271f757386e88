"""Gradients of the norms."""

from functools import partial

import torch
from torch import Tensor

from ..ops.norm.gated import GatedRmsNorm, GatedRmsNormBackward
from ..ops.norm.modulated import ModulatedNorm, ModulatedNormBackward
from ..ops.norm.norm import (
    AddLayerNorm,
    AddRmsNorm,
    LayerNorm,
    Norm,
    NormBackward,
    NormThenAdd,
    RmsNorm,
    settings_of,
)
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _save_with_residual(
    ctx: Context, outputs: tuple, source: Tensor, residual: Tensor, *parameters: Tensor | None
) -> tuple:
    ctx.set_materialize_grads(False)
    ctx.input_dtype = source.dtype
    _out, residual_out = outputs
    return residual_out, *parameters


def _backward(
    call: type[Norm],
    ctx: Context,
    needs: Needs,
    grad_out: Tensor | None,
    grad_residual_out: Tensor | None = None,
) -> Gradients:
    saved: tuple = *ctx.saved_tensors, None, None  # the parameters may be left out
    source, weight, bias = saved[:3]
    input_dtype = ctx.input_dtype if call.has_residual else None
    if grad_out is None:
        grad_out = torch.zeros_like(source, dtype=ctx.options.get("out_dtype") or input_dtype)
    gradient, copy, of_weight, of_bias = NormBackward.op(
        grad_out,
        grad_residual_out,
        source,
        weight,
        *settings_of(call.centred, **ctx.options),
        input_dtype,
        weight.dtype if needs.weight else None,
        bias.dtype if call.centred and needs.bias else None,
    )
    return {
        "input": gradient if copy is None else copy,
        "residual": gradient if call.has_residual else None,
        "weight": of_weight,
        "bias": of_bias,
    }


def _save_without_residual(
    ctx: Context, out: Tensor, source: Tensor, residual: Tensor, *parameters: Tensor | None
) -> tuple:
    return source, *parameters


def _then_add_backward(ctx: Context, needs: Needs, grad_out: Tensor) -> Gradients:
    source, weight, bias = ctx.saved_tensors
    dtypes = weight.dtype if needs.weight else None, bias.dtype if needs.bias else None
    gradient, _, of_weight, of_bias = NormBackward.op(
        grad_out, None, source, weight, *settings_of(**ctx.options), None, *dtypes
    )
    return {"input": gradient, "residual": grad_out, "weight": of_weight, "bias": of_bias}


def _modulated_backward(ctx: Context, needs: Needs, grad_out: Tensor) -> Gradients:
    source, weight, bias = ctx.saved_tensors
    bias_dtype, settings = bias.dtype if needs.bias else None, settings_of(**ctx.options)
    grads = ModulatedNormBackward.op(grad_out, None, source, weight, bias_dtype, *settings)
    return dict(zip(("input", "weight", "bias"), grads, strict=True))


def _gated_backward(ctx: Context, needs: Needs, grad_out: Tensor) -> Gradients:
    grads = GatedRmsNormBackward.op(grad_out, *ctx.saved_tensors, **ctx.options)
    return dict(zip(("x", "gate", "weight"), grads, strict=True))


for _call in (RmsNorm, LayerNorm, AddRmsNorm, AddLayerNorm):
    register_gradient(
        _call,
        _save_with_residual if _call.has_residual else None,
        partial(_backward, _call),
        is_pure=True,
    )
register_gradient(GatedRmsNorm, None, _gated_backward)
register_gradient(NormThenAdd, _save_without_residual, _then_add_backward, is_pure=True)
register_gradient(ModulatedNorm, None, _modulated_backward, is_pure=True)
register_no_gradient(NormBackward)
register_no_gradient(ModulatedNormBackward)
register_no_gradient(GatedRmsNormBackward)
