"""The gradients of `fp8_linear` and of `mlp` in fp8. The other 8-bit ops have none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.scaled import ScaledFmha
from ..ops.gemm.fp8_linear import RECIPES, Fp8Linear, operands_of
from ..ops.gemm.fp8_mlp import Fp8Mlp
from ..ops.gemm.linear import ActivationBackward
from ..ops.gemm.scaled import ScaledGemm, ScaledGroupedGemm
from ..ops.quantize.activation import QuantizeActivation
from ..ops.quantize.quantize import PublicQuantize, QuantizeBoth
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, outputs: Any) -> tuple:
    source, weight, _, recipe = args[:4]
    ctx.set_materialize_grads(False)
    # The saved scales stay in the graph, so that a double backward reaches them, and raises.
    ctx.mark_non_differentiable(*(data for data in outputs[1::2] if data is not None))
    ctx.shape, ctx.dtypes, ctx.recipe = source.shape, (source.dtype, weight.dtype), RECIPES[recipe]
    return outputs[1:]


def _product(ctx: Context, left: Any, right: Any, right_recipe: str, dtype: torch.dtype) -> Tensor:
    if right[0] is None:
        raise RuntimeError(
            "torch_hopper: this fp8 layer was traced without gradients, and saved nothing"
        )
    options = {"recipe_a": ctx.recipe.activations, "recipe_b": right_recipe, "out_dtype": dtype}
    return ScaledGemm.op(*operands_of(left, right), **options)


def _layer_gradients(
    ctx: Context, quantize: Callable, saved: tuple, needs: tuple[bool, ...], dtypes: tuple
) -> tuple[Any, Any]:
    """Of the input and the weight. `quantize` takes the options of `_quantize_both`."""
    recipe = ctx.recipe
    if not any(needs):
        return None, None
    narrow = quantize(recipe.gradient_dtype, recipe.activations, needs[1])
    return (
        _product(ctx, narrow, saved[2:], recipe.weights, dtypes[0]) if needs[0] else None,
        _product(ctx, narrow[2:], saved[:2], recipe.activations, dtypes[1]) if needs[1] else None,
    )


def _backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    needs, quantize = needs_of(ctx), partial(QuantizeBoth.op, grad)
    of_input, of_weight = _layer_gradients(ctx, quantize, ctx.saved_tensors, needs[:2], ctx.dtypes)
    return (
        of_input.view(ctx.shape) if needs[0] else None,
        of_weight,
        grad.sum(0) if needs[2] else None,
    )


def _save_mlp(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.activation, ctx.second_dtypes = args[5], (args[0].dtype, args[2].dtype)
    return outputs[1], *_save(ctx, (*args[:2], None, args[6]), outputs[1:])


def _mlp_backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    saved, needs = ctx.saved_tensors, needs_of(ctx)
    second = needs[0] or needs[1] or needs[3], needs[2]
    through, of_weight_out = _layer_gradients(
        ctx, partial(QuantizeBoth.op, grad), saved[5:], second, ctx.second_dtypes
    )
    quantize, of_bias_in = partial(QuantizeActivation.op, saved[0], through, ctx.activation), None
    if needs[3]:
        wide = ActivationBackward.op(through, saved[0], ctx.activation)
        quantize, of_bias_in = partial(QuantizeBoth.op, wide), wide.sum(0)
    of_input, of_weight_in = _layer_gradients(ctx, quantize, saved[1:5], needs[:2], ctx.dtypes)
    of_input = of_input.view(ctx.shape) if needs[0] else None
    return of_input, of_weight_in, of_weight_out, of_bias_in, grad.sum(0) if needs[4] else None


register_gradient(Fp8Mlp, _save_mlp, _mlp_backward)
register_autocast(Fp8Mlp.op, cast=(0,))
register_gradient(Fp8Linear, _save, _backward)
register_autocast(torch.ops.hopper.fp8_linear.default, cast=(0,))
for _call in (
    QuantizeBoth,
    QuantizeActivation,
    PublicQuantize,
    ScaledGemm,
    ScaledGroupedGemm,
    ScaledFmha,
):
    register_no_gradient(_call)
