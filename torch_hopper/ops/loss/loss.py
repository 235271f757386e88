"""`linear_cross_entropy` and `linear_log_probs`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import are_transforms_active
from ...runtime.autocast import Autocast
from ...runtime.checks import check_choice, check_finite, refuse
from ...runtime.declarations import Composite
from .postponed import PostponedLoss, can_postpone
from .private import HEAD, LOGITS, LogitStatistics, SummedLoss, counted, log_probs_of

_AUTOCAST = Autocast(("input", "weight"), keeps_float32="weight")


class Whole(NamedTuple):
    """The vocabulary, of which the weight is one shard."""

    size: int
    statistics: Callable[..., Tensor]


def _statistics(tensors: tuple, whole: Whole | None, options: dict[str, Any]) -> tuple[Tensor, int]:
    """Also gives the size of the vocabulary."""
    if whole:
        return whole.statistics(*tensors, **options), whole.size
    _source, weight, _target, _bias = tensors
    return LogitStatistics.op(*tensors, **options), weight.shape[0]


def linear_cross_entropy(
    source: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    whole: Whole | None = None,
    **options: Any,
) -> Tensor:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_finite("z_loss", z_loss, at_least=0)
    if not 0 <= label_smoothing <= 1:
        refuse("label_smoothing", label_smoothing, "between 0 and 1")
    tensors = source, weight, target, bias
    needs = [
        torch.is_grad_enabled() and t is not None and t.requires_grad
        for t in (source, weight, bias)
    ]
    # fp16 lacks the range for a gradient whose scale is not known yet. A transform shows only
    # whether its own level needs a gradient.
    is_one_pass = any(needs) and not label_smoothing and source.dtype != torch.float16
    if is_one_pass and not (whole or are_transforms_active()):
        if reduction != "none":
            options |= {"mean": reduction == "mean", "z_loss": z_loss}
            if needs[1] and can_postpone(source, weight):
                return PostponedLoss.op(*tensors, needs[0], needs[2], **options)[0]
            return SummedLoss.op(*tensors, *needs, **options)[0]
        if not any(needs[1:]):  # only a parameter's gradient mixes the tokens
            losses = SummedLoss.op(*tensors, *needs, z_loss=z_loss, per_token=True, **options)[0]
            return losses.where(target != options.get("ignore_index", -100), 0.0)
    statistics, vocabulary = _statistics(tensors, whole, options)
    ignore_index = options.get("ignore_index", -100)
    losses = 0.0 - log_probs_of(statistics, target, vocabulary, ignore_index)
    if label_smoothing or z_loss:
        shift, log_sum, *_, total = statistics.unbind(-1)
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * (
                log_sum - total / vocabulary
            )
        losses = losses + z_loss * (shift + log_sum).square() if z_loss else losses
    if reduction == "none":
        return losses
    return losses.sum() / counted(target, ignore_index) if reduction == "mean" else losses.sum()


def linear_log_probs(
    source: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    whole: Whole | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    statistics, vocabulary = _statistics((source, weight, target, bias), whole, options)
    log_probs = log_probs_of(statistics, target, vocabulary, options.get("ignore_index", -100))
    entropy = statistics[..., 3]
    return log_probs, entropy + torch.where(log_probs.isnan(), torch.nan, 0.0)


class LinearCrossEntropy(
    Composite,
    schema=f'linear_cross_entropy({HEAD}=None, *, str reduction="mean", float label_smoothing=0.0,'
    f" float z_loss=0.0, {LOGITS}) -> Tensor",
):
    autocast = _AUTOCAST
    decompose = linear_cross_entropy


class LinearLogProbs(
    Composite,
    schema=f"linear_log_probs({HEAD}=None, *, {LOGITS}) -> (Tensor log_probs, Tensor entropy)",
):
    autocast = _AUTOCAST
    decompose = linear_log_probs
