"""Gradients of the loss."""

from typing import Any

from torch import Tensor

from .._torch_internals import is_last_backward
from ..ops.blocks.gated_sum import GatedSumInPlace
from ..ops.loss.postponed import AddHeadGradient, HeadGradient, PostponedLoss
from ..ops.loss.private import LogitStatistics, LogitStatisticsBackward, SummedLoss, TokenMetrics
from ..ops.loss.scaling import ScaleGradient, ScaleGradientInPlace
from ..ops.loss.table_rows import AddRows
from ..runtime.checks import HALVES
from ..specs.blocks.kernels import VECTOR
from .accumulation import add_to_gradient
from .registry import (
    Context,
    Gradients,
    Needs,
    register_gradient,
    register_mutation,
    register_no_gradient,
)


def _statistics_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    of_input, of_weight, of_bias = LogitStatisticsBackward.op(
        *ctx.saved_tensors, grad, needs.input, needs.weight, needs.bias, **ctx.options
    )
    return {"input": of_input, "weight": of_weight, "bias": of_bias}


def _save_gradients(ctx: Context, outputs: tuple, *args: Any) -> tuple:
    """They stay in the graph, so that a double backward reaches them, and raises."""
    ctx.set_materialize_grads(False)
    _loss, of_input, of_weight, of_bias = outputs
    return of_input, of_weight, of_bias


def scaled_gradient(gradient: Tensor | None, factor: Tensor, is_needed: bool) -> Tensor | None:
    if not is_needed:
        return None
    if gradient is None:
        raise RuntimeError("torch_hopper: this loss was traced with fewer gradients than it needs")
    if factor.dim():  # one for each token
        return (gradient * factor[..., None]).to(gradient.dtype)
    if gradient.dim() == 1:  # a bias's, which is not rounded yet
        return gradient * factor
    if not is_last_backward(gradient, factor):
        return ScaleGradient.op(gradient, factor)
    ScaleGradientInPlace.op(gradient, factor)  # or the largest tensors would exist twice
    return gradient.detach()


def _accumulated(ctx: Context, gradient: Tensor | None, factor: Tensor) -> Tensor | None:
    """Scales the weight's gradient and adds it to `.grad` in one pass, if that may be done."""
    if gradient is None or factor.dim() or not is_last_backward(gradient, factor):
        return None
    if gradient.dtype not in HALVES or gradient.shape[1] % VECTOR:
        return None

    def add(total: Tensor) -> None:
        GatedSumInPlace.op(total, gradient, factor.expand(1, gradient.shape[1]))

    return add_to_gradient(ctx.next_functions[1][0], gradient.dtype, add)


def _refuse_gradients(others: tuple) -> None:
    if any(other is not None for other in others):
        raise NotImplementedError("torch_hopper: the backward of the loss has no gradient")


def _summed_backward(
    ctx: Context, needs: Needs, grad: Tensor | None, *others: Tensor | None
) -> Gradients:
    _refuse_gradients(others)
    if grad is None:
        return {}
    of_input, of_weight, of_bias = ctx.saved_tensors
    added = _accumulated(ctx, of_weight, grad) if needs.weight else None
    return {
        "input": scaled_gradient(of_input, grad, needs.input),
        "weight": scaled_gradient(of_weight, grad, needs.weight) if added is None else added,
        "bias": scaled_gradient(of_bias, grad, needs.bias),
    }


def _save_postponed(ctx: Context, outputs: tuple, source: Tensor, weight: Tensor, *_: Any) -> tuple:
    ctx.set_materialize_grads(False)
    ctx.weight = len(weight), weight.dtype
    return outputs[1:]


def _postponed_backward(
    ctx: Context, needs: Needs, grad: Tensor | None, *others: Tensor | None
) -> Gradients:
    _refuse_gradients(others)
    if grad is None:
        return {}
    (of_input, of_bias, *factors), (words, dtype) = ctx.saved_tensors, ctx.weight

    def add(total: Tensor) -> None:
        AddHeadGradient.op(total, *factors, grad)

    may_add = is_last_backward(grad)
    added = add_to_gradient(ctx.next_functions[1][0], dtype, add) if may_add else None
    return {
        "input": scaled_gradient(of_input, grad, needs.input),
        "weight": HeadGradient.op(*factors, grad, words, dtype) if added is None else added,
        "bias": scaled_gradient(of_bias, grad, needs.bias),
    }


register_gradient(PostponedLoss, _save_postponed, _postponed_backward)
register_no_gradient(HeadGradient)
register_mutation(AddHeadGradient)
register_gradient(LogitStatistics, lambda ctx, out, *args: (*args, out), _statistics_backward)
register_gradient(SummedLoss, _save_gradients, _summed_backward)
register_no_gradient(LogitStatisticsBackward)
register_no_gradient(TokenMetrics)
register_no_gradient(ScaleGradient)
register_mutation(ScaleGradientInPlace)
register_mutation(AddRows)
