"""A language model's head and its loss in one, so that the logits never exist."""

from typing import Any

from torch import Tensor

from .._torch_internals import assert_async
from ..ops.loss.loss import LinearCrossEntropy, LinearLogProbs

_WRONG_LABEL = (
    "torch_hopper: a label is out of bounds. Each must be the ignored index (-100), or at least 0"
    " and below the vocabulary size. After adding tokens, call model.resize_token_embeddings."
)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
) -> Tensor:
    """The cross-entropy of `softcap(logit_scale * linear(input, weight, bias))`, in fp32.

    Args:
        input: [..., H].
        weight: [V, H], of the input's dtype or fp32; and `bias` [V].
        target: [...], int64 or int32. One outside [0, V) makes its token's loss NaN.
        reduction: "mean", over the tokens that count; "sum"; or "none".
        label_smoothing: the share of each target that is spread over the vocabulary.
        z_loss: each token's loss gains `z_loss * logsumexp(logits) ** 2`.
        ignore_index: a token with this target gives 0, and costs no work.
        softcap: if not 0, logits become `softcap * tanh(logits / softcap)`.

    Example:
        >>> hidden = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> head = torch.randn(1000, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        >>> labels = torch.randint(1000, (2, 5), device=device)
        >>> torch_hopper.linear_cross_entropy(hidden, head, labels).backward()
    """
    return LinearCrossEntropy.op(
        input,
        weight,
        target,
        bias,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
    )


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy of each token's softmax. Both have gradients.

    Args:
        logit_scale: one over the temperature.

    The others are those of `linear_cross_entropy`.

    Returns:
        Two fp32 tensors of the target's shape.

    Example:
        >>> hidden = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> head = torch.randn(1000, 64, dtype=torch.bfloat16, device=device)
        >>> chosen = torch.randint(1000, (2, 5), device=device)
        >>> log_probs, entropy = torch_hopper.linear_log_probs(hidden, head, chosen)
    """
    return LinearLogProbs.op(
        input,
        weight,
        target,
        bias,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
    )


def with_pytorchs_edge_cases(
    loss: Tensor, target: Tensor, classes: int, options: dict[str, Any]
) -> Tensor:
    """Our loss, with the answers of `F.cross_entropy` to a wrong label and to an empty batch."""
    counts = target != options["ignore_index"]
    is_class = target.clamp(0, classes - 1) == target
    assert_async((is_class >= counts).all(), _WRONG_LABEL)
    if options["reduction"] != "mean":
        return loss
    # The mean of no tokens is NaN. This adds that or 0, and launches nothing in the backward.
    return loss + counts.any().acosh()
