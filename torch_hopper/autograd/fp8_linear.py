"""The gradients of `fp8_linear` and of `mlp` in fp8. The other 8-bit GEMMs have none."""

from typing import Any

from torch import Tensor

from ..ops.gemm.fp8_linear import Fp8Linear, Fp8LinearBackward
from ..ops.gemm.fp8_mlp import Fp8Mlp, Fp8MlpBackward
from ..ops.gemm.linear import ActivationBackward
from ..ops.gemm.scaled import ScaledGemm, ScaledGroupedGemm
from ..ops.quantize.quantize import PublicQuantize, QuantizeBoth
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _start_node(ctx: Context, quantized: list, source: Tensor, recipe: str, weights: tuple) -> None:
    """`quantized` is pairs of data and scales. `weights` are those that multiply the input."""
    ctx.set_materialize_grads(False)
    # The saved scales stay in the graph, so that a double backward reaches them, and raises.
    ctx.mark_non_differentiable(*[data for data in quantized[::2] if data is not None])
    ctx.recipe, ctx.shape, ctx.dtypes = recipe, source.shape, (source.dtype, weights[0].dtype)
    ctx.rows = [weight.shape[0] for weight in weights if weight is not None]


def _save(
    ctx: Context,
    outputs: tuple,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    saves_input: bool,
    saves_weight: bool,
    use_fast_accum: bool = False,
    second_weight: Tensor | None = None,
    third_weight: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple:
    _out, *quantized = outputs
    _start_node(ctx, quantized, source, recipe, (weight, second_weight, third_weight))
    return tuple(quantized)


def _wanted(dtypes: tuple, needs: tuple) -> list[Any]:
    return [dtype if is_needed else None for dtype, is_needed in zip(dtypes, needs, strict=True)]


def _layer_gradients(
    ctx: Context, grad: Tensor, saved: Any, needs: tuple, dtypes: tuple
) -> tuple[Any, Any]:
    """Of the input and the weight."""
    if not any(needs):
        return None, None
    return Fp8LinearBackward.op(grad, *saved, ctx.recipe, *_wanted(dtypes, needs))


def _of_each_weight(ctx: Context, joined: Tensor | None, *names: str) -> Gradients:
    if joined is None or len(ctx.rows) == 1:
        return {names[0]: joined}
    return dict(zip(names, joined.split_with_sizes(ctx.rows), strict=False))


def _backward(ctx: Context, needs: Needs, grad: Tensor | None, *_: Tensor | None) -> Gradients:
    if grad is None:
        return {}
    wanted = needs.input, needs.weight or needs.second_weight or needs.third_weight
    of_input, of_weights = _layer_gradients(ctx, grad, ctx.saved_tensors, wanted, ctx.dtypes)
    return {
        "input": of_input.view(ctx.shape) if needs.input else None,
        "bias": grad.sum(0) if needs.bias else None,
        "residual": grad if needs.residual else None,
        **_of_each_weight(ctx, of_weights, "weight", "second_weight", "third_weight"),
    }


def _save_mlp(
    ctx: Context,
    outputs: tuple,
    source: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    activation: str,
    recipe: str,
    saves_inputs: bool,
    saves_weights: bool,
    second_half: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple:
    _out, preact, *quantized = outputs
    _start_node(ctx, quantized, source, recipe, (weight_in, second_half))
    ctx.activation, ctx.second_dtypes = activation, (source.dtype, weight_out.dtype)
    return preact, *quantized


def _mlp_backward(ctx: Context, needs: Needs, grad: Tensor | None, *_: Tensor | None) -> Gradients:
    if grad is None:
        return {}
    preact, *quantized = ctx.saved_tensors
    of_first, of_second = quantized[: len(quantized) // 2], quantized[len(quantized) // 2 :]
    first = needs.input, needs.weight_in or needs.second_half
    second = any(first) or needs.bias_in, needs.weight_out
    of_bias_in = None
    if any(first) and not needs.bias_in:
        wanted = _wanted((*ctx.dtypes, ctx.second_dtypes[1]), (*first, needs.weight_out))
        of_input, joined, of_weight_out = Fp8MlpBackward.op(
            grad, preact, *quantized, ctx.activation, ctx.recipe, *wanted
        )
    else:
        through, of_weight_out = _layer_gradients(ctx, grad, of_second, second, ctx.second_dtypes)
        if needs.bias_in:
            through = ActivationBackward.op(through, preact, ctx.activation)
            of_bias_in = through.sum(0)
        of_input, joined = _layer_gradients(ctx, through, of_first, first, ctx.dtypes)
    return {
        "input": of_input.view(ctx.shape) if needs.input else None,
        "weight_out": of_weight_out,
        "bias_in": of_bias_in,
        "bias_out": grad.sum(0) if needs.bias_out else None,
        "residual": grad if needs.residual else None,
        **_of_each_weight(ctx, joined, "weight_in", "second_half"),
    }


register_gradient(Fp8Mlp, _save_mlp, _mlp_backward, is_pure=True)
register_gradient(Fp8Linear, _save, _backward, is_pure=True)
register_no_gradient(Fp8MlpBackward)
for _call in (QuantizeBoth, Fp8LinearBackward, PublicQuantize, ScaledGemm, ScaledGroupedGemm):
    register_no_gradient(_call)
