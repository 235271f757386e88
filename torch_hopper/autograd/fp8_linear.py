"""The gradient of `fp8_linear`. The other 8-bit ops have none."""

from typing import Any

import torch
from torch import Tensor

from ..ops.attention.scaled import ScaledFmha
from ..ops.gemm.fp8_linear import RECIPES, Fp8Linear, operands_of
from ..ops.gemm.scaled import ScaledGemm, ScaledGroupedGemm
from ..ops.quantize.quantize import PublicQuantize, QuantizeBoth
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, outputs: Any) -> tuple:
    source, weight, _, recipe = args[:4]
    ctx.set_materialize_grads(False)
    # The saved scales stay in the graph, so that a double backward reaches them, and raises.
    ctx.mark_non_differentiable(*(data for data in outputs[1::2] if data is not None))
    ctx.shape, ctx.weight_dtype, ctx.recipe = source.shape, weight.dtype, RECIPES[recipe]
    return outputs[1:]


def _backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    saved, recipe = ctx.saved_tensors, ctx.recipe
    source, weight = saved[:2], saved[2:]
    if any(
        needs and other[0] is None
        for needs, other in zip(needs_of(ctx), (weight, source), strict=False)
    ):
        raise RuntimeError(
            "torch_hopper: this fp8_linear was traced without gradients, and saved nothing"
        )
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
for _call in (QuantizeBoth, PublicQuantize, ScaledGemm, ScaledGroupedGemm, ScaledFmha):
    register_no_gradient(_call)
