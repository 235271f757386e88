"""What a trainer wants to know of each token, with its gradients computed ahead if they can be.

Any loss of the tokens' log-probabilities scales each row of the input's gradient by one number. So
a frozen head never needs its logits twice. Nor does a trained one whose tokens all weigh the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..autograd.loss import scaled_gradient
from ..ops.loss.private import (
    LogitStatisticsBackward,
    TokenMetrics,
    log_probs_of,
    statistics_gradient,
)
from ..specs.gemm.parts import STATISTICS


class Scores(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    """It has no gradient."""
    is_top1: Tensor


class _Scoring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: dict[str, float],
        on_miss: Callable[[], None] | None,
    ) -> Any:
        ahead = ctx.needs_input_grad[:3] if on_miss else (False,) * 3
        metrics, *gradients = TokenMetrics.op(source, weight, target, bias, *ahead, **options)
        statistics, words = metrics[:, : len(STATISTICS)], len(weight)
        ctx.save_for_backward(source, weight, target, bias, statistics)
        ctx.set_materialize_grads(False)
        # They are not saved: a backward scales them in place, and a second one computes them anew.
        ctx.options, ctx.on_miss, ctx.gradients = options, on_miss, any(ahead) and gradients
        shift, _, _, entropy, total, is_top1 = metrics.unbind(1)
        constants = shift.add(total, alpha=1 / words), is_top1.bool()
        ctx.mark_non_differentiable(*constants)
        return log_probs_of(statistics, target, words, -100), entropy.clone(), *constants

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None, *_: Any) -> Any:
        (*head, statistics), gradients, ctx.gradients = ctx.saved_tensors, ctx.gradients, None
        needs, is_plain = ctx.needs_input_grad[:3], of_entropy is None and of_log_probs is not None
        if gradients and is_plain and not torch.is_grad_enabled():
            factors = -of_log_probs  # type: ignore[operator]
            if not any(needs[1:]):
                return gradients[0].mul_(factors[:, None]), None, None, None, None, None
            if (factors == factors[0]).all():
                scaled = map(scaled_gradient, gradients, [factors[0]] * 3, needs)
                return *scaled, None, None, None
        if gradients:
            del gradients
            ctx.on_miss()
        grad = statistics_gradient(statistics, of_log_probs, of_entropy)
        found = LogitStatisticsBackward.op(*head, statistics, grad, *needs, **ctx.options)
        return *found, None, None, None


def token_scores(
    source: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    is_mean: bool = False,
    on_miss: Callable[[], None] | None = None,
    **options: float,
) -> Scores:
    """As `linear_log_probs`, for a matrix of tokens that all count, and without autocast.

    Args:
        is_mean: whether the loss is expected to weigh all tokens alike. The backward checks that,
            and so waits for the GPU.
        on_miss: is called if gradients were computed ahead in vain. Without it, none are.
    """
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    # fp16 lacks the range for a gradient whose scale is not known yet.
    is_possible = torch.is_grad_enabled() and len(target) and source.dtype != torch.float16
    on_miss = on_miss if is_possible and (is_mean or is_frozen) else None
    return Scores(*_Scoring.apply(source, weight, bias, target, options, on_miss))
