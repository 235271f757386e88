"""Gradients and autocast of the loss."""

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import is_last_backward
from ..ops.loss import loss as _public  # noqa: F401  (defines its ops)
from ..ops.loss.private import LogitStatistics, LogitStatisticsBackward, SummedLoss
from ..ops.loss.scaling import ScaleGradient, ScaleGradientInPlace
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_mutation, register_no_gradient


def _statistics_backward(ctx: Context, grad: Tensor) -> tuple:
    of_input, of_weight, _, of_bias = needs_of(ctx)[:4]
    needs = of_input, of_weight, of_bias
    *gradients, grad_bias = LogitStatisticsBackward.op(
        *ctx.saved_tensors, grad, *needs, **ctx.options
    )
    return *gradients, None, grad_bias


def _save_gradients(ctx: Context, args: tuple, outputs: Any) -> tuple:
    """They stay in the graph, so that a double backward reaches them, and raises."""
    ctx.set_materialize_grads(False)
    return outputs[1:]


def _scaled(gradient: Tensor | None, factor: Tensor, is_needed: bool) -> Tensor | None:
    if not is_needed:
        return None
    if gradient is None:
        raise RuntimeError("torch_hopper: this loss was traced with fewer gradients than it needs")
    if gradient.dim() == 1:  # a bias's, which is not rounded yet
        return gradient * factor
    if not is_last_backward(gradient, factor):
        return ScaleGradient.op(gradient, factor)
    ScaleGradientInPlace.op(gradient, factor)  # or the largest tensors would exist twice
    return gradient.detach()


def _summed_backward(ctx: Context, grad: Tensor | None, *others: Tensor | None) -> tuple:
    if any(other is not None for other in others):
        raise NotImplementedError("torch_hopper: the backward of the loss has no gradient")
    if grad is None:
        return ()
    (source, weight, bias), needs = ctx.saved_tensors, needs_of(ctx)
    scaled = _scaled(source, grad, needs[0]), _scaled(weight, grad, needs[1])
    return *scaled, None, _scaled(bias, grad, needs[3])


register_gradient(LogitStatistics, lambda ctx, args, out: (*args, out), _statistics_backward)
register_gradient(SummedLoss, _save_gradients, _summed_backward)
register_no_gradient(LogitStatisticsBackward)
register_no_gradient(ScaleGradient)
register_mutation(ScaleGradientInPlace)
register_autocast(torch.ops.hopper.linear_cross_entropy.default, cast=(0, 1), keeps_float32=(1,))
register_autocast(torch.ops.hopper.linear_log_probs.default, cast=(0, 1), keeps_float32=(1,))
