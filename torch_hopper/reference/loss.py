"""The statistics of a linear layer's logits, and their gradients, a chunk of tokens at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .gemm import product, widened

_CHUNK_LOGITS = 2**26


class Head(NamedTuple):
    """`source` is a matrix, and `target` a vector."""

    source: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    ignore_index: int = -100
    logit_scale: float = 1.0
    softcap: float = 0.0


class _Chunk(NamedTuple):
    rows: slice
    counts: Tensor
    source: Tensor
    logits: Tensor
    is_target: Tensor


def _chunks(head: Head, weight: Tensor) -> Iterator[_Chunk]:
    step, columns = (
        max(_CHUNK_LOGITS // len(weight), 1),
        torch.arange(len(weight), device=weight.device),
    )
    for rows in (slice(first, first + step) for first in range(0, len(head.source), step)):
        target = head.target[rows, None].long()
        counts = target != head.ignore_index
        source = widened(head.source[rows]).where(counts, 0)
        logits = product(source, weight.T, head.bias) * head.logit_scale
        logits = (logits / head.softcap).tanh() * head.softcap if head.softcap else logits
        yield _Chunk(rows, counts, source, logits, target == columns)


def _multiplied_weight(head: Head) -> Tensor:
    return widened(head.weight.to(head.source.dtype))


def statistics(head: Head, out: Tensor) -> Tensor:
    """As many of them as `out` has room for."""
    for rows, counts, _, logits, is_target in _chunks(head, _multiplied_weight(head)):
        shift = logits.amax(1).clamp(min=torch.finfo(logits.dtype).min)
        logits = logits - shift.unsqueeze(1)
        entropy = torch.special.entr(logits.softmax(1)).sum(1)
        results = (
            shift,
            logits.logsumexp(1),
            logits.where(is_target, 0).sum(1),
            entropy,
            logits.sum(1),
            is_target.gather(1, logits.argmax(1, keepdim=True))[:, 0].to(logits.dtype),
        )
        out[rows] = torch.stack(results[: out.shape[1]], 1).where(counts, 0)
    return out


def logit_gradients(head: Head, saved: Tensor, grad: Tensor) -> Iterator[tuple[_Chunk, Tensor]]:
    for chunk in _chunks(head, _multiplied_weight(head)):
        rows, counts, _, logits, is_target = chunk
        shift, log_sum, _, entropy, _ = saved[rows].split(1, 1)
        _, of_log_sum, of_picked, of_entropy, of_total = grad[rows].split(1, 1)
        logs = (logits - shift - log_sum).clamp(min=-1e4)
        grad_logits = logs.exp() * (of_log_sum - of_entropy * (logs + entropy))
        grad_logits = (grad_logits + of_total + of_picked * is_target) * head.logit_scale
        grad_logits = (
            grad_logits * (1 - (logits / head.softcap).square()) if head.softcap else grad_logits
        )
        yield chunk, grad_logits.where(counts, 0)


def gradients(head: Head, saved: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the source, the weight and the bias."""
    weight = _multiplied_weight(head)
    grad_source, grad_weight = weight.new_empty(head.source.shape), torch.zeros_like(weight)
    grad_bias = weight.new_zeros(len(weight))
    for chunk, grad_logits in logit_gradients(head, saved, grad):
        grad_source[chunk.rows] = grad_logits @ weight
        grad_weight += grad_logits.T @ chunk.source
        grad_bias += grad_logits.sum(0)
    return grad_source, grad_weight, grad_bias
