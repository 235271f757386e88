"""The loss on DTensors. Of a sharded vocabulary, only a few numbers a token are exchanged."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ...ops.loss import loss as local
from ...ops.loss.private import LogitStatistics, LogitStatisticsBackward
from ...runtime.checks import refuse, refuse_shape

_WHOLE = Replicate()
_IGNORED, _ELSEWHERE = -1, -2


class _WholeStatistics(torch.autograd.Function):
    """Of all shards' logits. Given these, a shard's gradients need nothing from the others."""

    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor,
        column: Tensor,
        bias: Tensor | None,
        reduce: Callable[[Tensor, str], Tensor],
        options: dict[str, Any],
    ) -> Tensor:
        of_shard = LogitStatistics.op(source, weight, column, bias, **options)
        shard_shift, log_sum, picked, entropy, total = of_shard.unbind(-1)
        shift = reduce(shard_shift.clone(), "max")
        distance = shard_shift - shift
        log_mass = log_sum + distance
        mass, picked = log_mass.exp(), (picked + distance).where(column >= 0, 0)
        # A shard whose logits are all -inf has no mass, and no entropy either.
        weighted = (mass * (entropy - log_mass)).where(mass != 0, 0)
        terms = mass, picked, weighted, total + len(weight) * distance
        mass, picked, weighted, total = reduce(torch.stack(terms, -1), "sum").unbind(-1)
        whole = torch.stack((shift, mass.log(), picked, weighted / mass + mass.log(), total), -1)
        whole = whole.where(column.unsqueeze(-1) != _IGNORED, 0)
        ctx.save_for_backward(source, weight, column, bias, whole)
        ctx.options = options
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        of_input, of_weight, _, of_bias = ctx.needs_input_grad[:4]
        *gradients, grad_bias = LogitStatisticsBackward.op(
            *ctx.saved_tensors, grad, of_input, of_weight, of_bias, **ctx.options
        )
        return *gradients, None, grad_bias, None, None


class _Shards:
    """Each mesh dimension divides the vocabulary, or the tokens, or nothing."""

    def __init__(self, source: Any, weight: Any, target: Any, bias: Any) -> None:
        if not all(x is None or isinstance(x, DTensor) for x in (source, weight, bias)):
            refuse("one operand of the loss", "a plain tensor", "a DTensor like the others")
        self._mesh, self._vocabulary = source.device_mesh, weight.shape[0]
        if target.shape != source.shape[:-1]:
            refuse_shape("target", target, str(list(source.shape[:-1])))
        if not isinstance(target, DTensor):
            target = DTensor.from_local(target, self._mesh, [_WHOLE] * self._mesh.ndim)
        fills_every_shard = self._vocabulary >= self._mesh.size() ** 2
        self._divides = [p == Shard(0) and fills_every_shard for p in weight.placements]
        self._tokens = [
            p if p in map(Shard, range(target.dim())) and not divides else _WHOLE
            for p, divides in zip(source.placements, self._divides, strict=True)
        ]
        self._words = [Shard(0) if divides else _WHOLE for divides in self._divides]
        self._shape, target = target.shape, target.redistribute(self._mesh, self._tokens).to_local()
        weight, bias = self._local(weight, self._words), self._local(bias, self._words)
        self.tensors = self._local(source, self._tokens), weight, target, bias
        self.whole = local.Whole(self._vocabulary, self._statistics) if any(self._divides) else None

    def _local(self, tensor: Any, placements: list[Any]) -> Any:
        """Where the work is divided, each copy of a whole operand gets a part of the gradient."""
        if tensor is None:
            return None
        triples = zip(placements, self._tokens, self._words, strict=True)
        of_gradient = [Partial() if p == _WHOLE and a != b else p for p, a, b in triples]
        if list(tensor.placements) != placements:  # or its backward would add the parts at once
            tensor = tensor.redistribute(self._mesh, placements)
        return tensor.to_local(grad_placements=of_gradient)

    def _first_word(self) -> int:
        first, size = 0, self._vocabulary
        for dim in (dim for dim, divides in enumerate(self._divides) if divides):
            each = -(-size // self._mesh.size(dim))
            before = each * self._mesh.get_local_rank(dim)
            first, size = first + before, min(each, size - before)
        return first

    def _reduced(self, part: Tensor, how: str) -> Tensor:
        placements = [Partial(how) if divides else _WHOLE for divides in self._divides]
        parts = DTensor.from_local(part, self._mesh, placements)
        return parts.redistribute(self._mesh, [_WHOLE] * self._mesh.ndim).to_local()

    def _statistics(
        self, source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        counts, column = target != options.get("ignore_index", -100), target - self._first_word()
        is_here = (column >= 0) & (column < len(weight))
        column = column.where(is_here, _ELSEWHERE).where(counts, _IGNORED)
        options["ignore_index"] = _IGNORED
        return _WholeStatistics.apply(source, weight, column, bias, self._reduced, options)

    def of_tokens(self, part: Tensor) -> Tensor:
        like = torch.empty(self._shape, device="meta")
        return DTensor.from_local(
            part, self._mesh, self._tokens, shape=like.shape, stride=like.stride()
        )

    def summed(self, part: Tensor) -> DTensor:
        placements: list[Placement] = [_WHOLE if p == _WHOLE else Partial() for p in self._tokens]
        parts = DTensor.from_local(part, self._mesh, placements)
        return parts.redistribute(self._mesh, [_WHOLE] * self._mesh.ndim)


def _has_shards(*tensors: Tensor | None) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def linear_cross_entropy(
    source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    if not _has_shards(source, weight, target, bias):
        return local.linear_cross_entropy(source, weight, target, bias, **options)
    shards, reduction = _Shards(source, weight, target, bias), options.get("reduction", "mean")
    options["reduction"] = "sum" if reduction == "mean" else reduction
    part = local.linear_cross_entropy(*shards.tensors, whole=shards.whole, **options)
    if reduction != "mean":
        return shards.of_tokens(part) if reduction == "none" else shards.summed(part)
    count = shards.summed((shards.tensors[2] != options.get("ignore_index", -100)).sum())
    return shards.summed(part / count.to_local().clamp(min=1))


def linear_log_probs(
    source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    if not _has_shards(source, weight, target, bias):
        return local.linear_log_probs(source, weight, target, bias, **options)
    shards = _Shards(source, weight, target, bias)
    part = local.linear_log_probs(*shards.tensors, whole=shards.whole, **options)
    return tuple(map(shards.of_tokens, part))
