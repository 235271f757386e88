"""The gradients of `fp8_linear` and of `mlp` in fp8. The other 8-bit ops have none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.scaled import ScaledFmha
from ..ops.gemm.fp8_linear import Fp8Linear, Fp8LinearBackward
from ..ops.gemm.fp8_mlp import Fp8Mlp
from ..ops.gemm.linear import ActivationBackward
from ..ops.gemm.scaled import ScaledGemm, ScaledGroupedGemm
from ..ops.quantize.quantize import PublicQuantize, QuantizeBoth
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, outputs: Any) -> tuple:
    source, weight, _, ctx.recipe = args[:4]
    ctx.set_materialize_grads(False)
    # The saved scales stay in the graph, so that a double backward reaches them, and raises.
    ctx.mark_non_differentiable(*(data for data in outputs[1::2] if data is not None))
    ctx.shape, ctx.dtypes = source.shape, (source.dtype, weight.dtype)
    ctx.rows = [own.shape[0] for own in (weight, *args[7:]) if own is not None]
    return outputs[1:]


def _layer_gradients(
    ctx: Context, grad: Tensor, saved: tuple, needs: tuple, dtypes: tuple, *activation: Any
) -> tuple[Any, Any]:
    """Of the input and the weight."""
    if not any(needs):
        return None, None
    wanted = (dtype if is_needed else None for dtype, is_needed in zip(dtypes, needs, strict=True))
    return Fp8LinearBackward.op(grad, *saved, ctx.recipe, *wanted, *activation)


def _of_each_weight(ctx: Context, joined: Tensor | None) -> Sequence[Tensor | None]:
    return [joined] if joined is None or len(ctx.rows) == 1 else joined.split_with_sizes(ctx.rows)


def _backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    needs = needs_of(ctx)
    wanted = needs[0], needs[1] or any(needs[7:9])
    of_input, of_weights = _layer_gradients(ctx, grad, ctx.saved_tensors, wanted, ctx.dtypes)
    first, *further = _of_each_weight(ctx, of_weights)
    of_input, of_bias = (
        of_input.view(ctx.shape) if needs[0] else None,
        grad.sum(0) if needs[2] else None,
    )
    return of_input, first, of_bias, *[None] * 4, *further


def _save_mlp(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.activation, ctx.second_dtypes = args[5], (args[0].dtype, args[2].dtype)
    return outputs[1], *_save(ctx, (*args[:2], None, args[6], *[None] * 3, args[9]), outputs[1:])


def _mlp_backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    (preact, *saved), needs = ctx.saved_tensors, needs_of(ctx)
    first = needs[0], needs[1] or needs[9]
    second = any(first) or needs[3], needs[2]
    through, of_weight_out = _layer_gradients(ctx, grad, saved[4:], second, ctx.second_dtypes)
    activation: tuple = preact, ctx.activation
    of_bias_in = None
    if needs[3]:
        through = ActivationBackward.op(through, *activation)
        activation, of_bias_in = (), through.sum(0)
    of_input, joined = _layer_gradients(ctx, through, saved[:4], first, ctx.dtypes, *activation)
    of_weight_in, *of_second_half = _of_each_weight(ctx, joined)
    of_input = of_input.view(ctx.shape) if needs[0] else None
    of_biases = of_bias_in, grad.sum(0) if needs[4] else None
    return of_input, of_weight_in, of_weight_out, *of_biases, *[None] * 4, *of_second_half


register_gradient(Fp8Mlp, _save_mlp, _mlp_backward)
register_autocast(Fp8Mlp.op, cast=(0,))
register_gradient(Fp8Linear, _save, _backward)
register_autocast(torch.ops.hopper.fp8_linear.default, cast=(0,))
for _call in (
    QuantizeBoth,
    Fp8LinearBackward,
    PublicQuantize,
    ScaledGemm,
    ScaledGroupedGemm,
    ScaledFmha,
):
    register_no_gradient(_call)
