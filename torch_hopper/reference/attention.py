"""Attention with the whole matrix of scores in memory. Both directions fill given outputs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..specs.attention.kernels import COARSE_LSE
from ..specs.dropout import keep_scale
from .dropout import kept
from .programs import Evaluation


class Options(NamedTuple):
    softmax_scale: float | None
    left: int
    right: int
    top_left: bool
    softcap: float
    dropout_p: float

    def scale(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    function: tuple[str, Sequence[Tensor]] | None = None
    """A score function, and its tensors."""


class Saved(NamedTuple):
    """What the backward takes beyond the forward's inputs."""

    grad_out: Tensor
    out: Tensor
    lse: Tensor
    grad_lse: Tensor | None


class _Part(NamedTuple):
    """A dense batch, or one packed sequence. It gives [batch, heads, length, ...] views."""

    sequence: int | None = None
    query_range: slice = slice(None)
    key_range: slice = slice(None)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if self.sequence is None else tensor.unsqueeze(0)

    def queries(self, tensor: Tensor) -> Tensor:
        return self._batched(tensor)[:, self.query_range].transpose(1, 2)

    def keys(self, tensor: Tensor) -> Tensor:
        return self._batched(tensor)[:, self.key_range].transpose(1, 2)

    def statistic(self, tensor: Tensor) -> Tensor:
        return self._batched(tensor)[:, :, self.query_range, None]


def _parts(operands: Operands, bounds: tuple[Tensor, Tensor] | None) -> Iterator[_Part]:
    if operands.q.numel() == 0:
        return
    if bounds is None:
        yield _Part()
        return
    queries, keys = (itertools.pairwise(ends.clamp(min=0).tolist()) for ends in bounds)
    for sequence, (query_ends, key_ends) in enumerate(zip(queries, keys, strict=True)):
        yield _Part(sequence, slice(*query_ends), slice(*key_ends))


def positioned(
    logits: Tensor,
    queries: int | Tensor,
    keys: int | Tensor,
    slopes: Tensor | None,
    options: Options,
) -> Tensor:
    """In place: ALiBi and the band, for sequences that have so many queries and keys."""
    rows, columns = (torch.arange(size, device=logits.device) for size in logits.shape[-2:])
    ahead = columns - rows.unsqueeze(1) - (0 if options.top_left else keys - queries)
    hidden = (options.left >= 0) & (-ahead > options.left)
    hidden = hidden | ((options.right >= 0) & (ahead > options.right))
    if slopes is not None:
        logits -= slopes.to(logits.dtype)[..., None, None] * ahead.abs()
    return logits.masked_fill_(
        hidden | (rows.unsqueeze(1) >= queries) | (columns >= keys), -math.inf
    )


class _Scores:
    """One part's logits, and its operands: widened, with K and V repeated for each query head."""

    def __init__(self, operands: Operands, part: _Part, options: Options) -> None:
        wide = torch.promote_types(operands.q.dtype, torch.float32)
        self.group = operands.q.shape[-2] // operands.k.shape[-2]
        self.q = part.queries(operands.q).to(wide)
        self.k, self.v = (
            part.keys(tensor).to(wide).repeat_interleave(self.group, dim=1)
            for tensor in (operands.k, operands.v)
        )
        scale = options.scale(self.q.shape[-1])
        logits = self.q @ self.k.mT * scale
        self.slope: Tensor | float = scale
        """The derivative of a logit by its score."""
        if options.softcap:
            capped = torch.tanh(logits / options.softcap)
            logits, self.slope = capped * options.softcap, scale * (1 - capped.square())
        self.function = operands.function and Evaluation(*operands.function, logits)
        if self.function:
            logits = self.function.result.clone()

        if operands.bias is not None and operands.bias.dtype == torch.bool:
            logits.masked_fill_(~operands.bias, -math.inf)
        elif operands.bias is not None:
            logits += operands.bias
        if (slopes := operands.slopes) is not None and slopes.dim() == 2:
            slopes = slopes if part.sequence is None else slopes[part.sequence]
        self.logits = positioned(logits, logits.shape[2], logits.shape[3], slopes, options)

        self.dropout: Tensor | float = 1.0
        if options.dropout_p > 0 and operands.seed is not None:
            mask = kept(operands.seed, options.dropout_p, logits.shape, part.sequence or 0)
            self.dropout = mask.to(wide) * keep_scale(options.dropout_p)

    def exponentials(self, lse: Tensor) -> Tensor:
        return (self.logits - lse.masked_fill(lse == -math.inf, 0)).exp()

    def probabilities(self, lse: Tensor) -> Tensor:
        """A large `lse` is too coarse. Where it covers only these keys, take their softmax."""
        excess = lse - self.logits.logsumexp(-1, keepdim=True)
        has_no_other_keys = excess <= lse.abs() * (2 * torch.finfo(lse.dtype).eps)
        is_coarse = (lse.abs() >= COARSE_LSE) & lse.isfinite()
        return torch.where(
            is_coarse & has_no_other_keys, self.logits.softmax(-1), self.exponentials(lse)
        )


def forward(
    operands: Operands,
    bounds: tuple[Tensor, Tensor] | None,
    sinks: Tensor | None,
    options: Options,
    out: Tensor,
    lse: Tensor,
) -> None:
    out.zero_()
    lse.fill_(-math.inf)
    for part in _parts(operands, bounds):
        scores = _Scores(operands, part, options)
        total = scores.logits.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.to(total.dtype)[:, None, None])
        # Far from zero, `total` is too coarse for the probabilities to sum to 1 by themselves.
        probabilities = scores.exponentials(total)
        mass = probabilities.sum(-1, keepdim=True)
        if sinks is not None:
            mass += (sinks[:, None, None] - total).exp().nan_to_num(0)
        probabilities = probabilities / mass.masked_fill(mass == 0, 1) * scores.dropout
        part.queries(out).copy_(probabilities @ scores.v)
        part.statistic(lse).copy_(total)


def backward(
    operands: Operands,
    bounds: tuple[Tensor, Tensor] | None,
    saved: Saved,
    options: Options,
    *results: Tensor,
    grad_bias: Tensor | None = None,
    grad_tensors: dict[int, Tensor] | None = None,
) -> None:
    """It adds to `grad_bias`, and to the gradients of the score function's tensors."""
    grad_q, grad_k, grad_v, delta = (result.zero_() for result in results)
    for part in _parts(operands, bounds):
        scores, lse = _Scores(operands, part, options), part.statistic(saved.lse)
        grad_out = part.queries(saved.grad_out).to(lse.dtype)
        row_delta = (grad_out * part.queries(saved.out)).sum(-1, keepdim=True)
        if saved.grad_lse is not None:
            row_delta -= part.statistic(saved.grad_lse)
        part.statistic(delta).copy_(row_delta.masked_fill_(lse == -math.inf, 0))
        probabilities = scores.probabilities(lse)
        grad_scores = probabilities * (grad_out @ scores.v.mT * scores.dropout - row_delta)
        if grad_bias is not None:
            grad_bias += grad_scores.sum_to_size(grad_bias.shape)
        if scores.function:
            scores.function.learn(grad_scores, grad_tensors or {})
            grad_scores = scores.function.chain(grad_scores)
        grad_scores *= scores.slope
        part.queries(grad_q).copy_(grad_scores @ scores.k)
        for target, by_query_head in (
            (grad_k, grad_scores.mT @ scores.q),
            (grad_v, (probabilities * scores.dropout).mT @ grad_out),
        ):
            part.keys(target).copy_(by_query_head.unflatten(1, (-1, scores.group)).sum(2))
