"""The gradient of `fp8_linear`. The other 8-bit ops have none."""

from typing import Any

import torch
from torch import Tensor

from ..ops.fp8_linear import RECIPES, Fp8Linear, operands_of
from ..ops.quantize import PublicQuantize, QuantizeBoth
from ..ops.scaled_attention import ScaledFmha
from ..ops.scaled_gemm import ScaledGemm
from .registry import Context, needs_of, register_autocast, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, outputs: Any) -> tuple:
    source, weight, _, recipe = args[:4]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(tensor for tensor in outputs[1:] if tensor is not None))
    ctx.shape, ctx.weight_dtype, ctx.recipe = source.shape, weight.dtype, RECIPES[recipe]
    return outputs[1:]


def _backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    saved, recipe = ctx.saved_tensors, ctx.recipe
    source, weight = saved[:2], saved[2:]
    narrow = QuantizeBoth.op(grad, recipe.gradient_dtype, recipe.activations, source[0] is not None)

    def product(left: Any, right: Any, right_recipe: str, dtype: torch.dtype) -> Tensor:
        options = {"recipe_a": recipe.activations, "recipe_b": right_recipe, "out_dtype": dtype}
        return ScaledGemm.op(*operands_of(left, right), **options)

    grad_input = grad_weight = None
    if weight[0] is not None:
        grad_input = product(narrow, weight, recipe.weights, grad.dtype).view(ctx.shape)
    if source[0] is not None:
        grad_weight = product(narrow[2:], source, recipe.activations, ctx.weight_dtype)
    return grad_input, grad_weight, grad.sum(0) if needs_of(ctx)[2] else None


register_gradient(Fp8Linear, _save, _backward)
register_autocast(torch.ops.hopper.fp8_linear.default, cast=(0,))
for _call in (QuantizeBoth, PublicQuantize, ScaledGemm, ScaledFmha):
    register_no_gradient(_call)
