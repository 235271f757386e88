"""The loss on DTensors. Of a sharded vocabulary, only a few numbers a token are exchanged."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ...ops.loss import loss as local
from ...ops.loss.private import LogitStatistics
from ...runtime.checks import refuse, refuse_shape

_WHOLE = Replicate()
_IGNORED, _ELSEWHERE = -1, -2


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
        own = self._local(weight, self._words), self._local(bias, self._words)
        self.tensors = self._local(source, self._tokens), own[0], target, own[1]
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

    def _reduced(self, own: Tensor, how: str) -> Tensor:
        placements = [Partial(how) if divides else _WHOLE for divides in self._divides]
        parts = DTensor.from_local(own, self._mesh, placements)
        return parts.redistribute(self._mesh, [_WHOLE] * self._mesh.ndim).to_local()

    def _statistics(
        self, source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        counts, column = target != options.get("ignore_index", -100), target - self._first_word()
        is_own = (column >= 0) & (column < len(weight))
        column = column.where(is_own, _ELSEWHERE).where(counts, _IGNORED)
        own = LogitStatistics.op(
            source, weight, column, bias, **options | {"ignore_index": _IGNORED}
        )
        own_shift, log_sum, picked, entropy, total = own.unbind(-1)
        shift = self._reduced(own_shift.detach().clone(), "max")
        distance = own_shift.detach() - shift
        log_mass = log_sum + distance
        mass, picked = log_mass.exp(), (picked + distance).where(is_own, 0)
        terms = mass, picked, mass * (entropy - log_mass), total + len(weight) * distance
        mass, picked, weighted, total = self._reduced(torch.stack(terms, -1), "sum").unbind(-1)
        whole = shift, mass.log(), picked, weighted / mass + mass.log(), total
        return torch.stack(whole, -1).where(counts.unsqueeze(-1), 0)

    def of_tokens(self, own: Tensor) -> Tensor:
        like = torch.empty(self._shape, device="meta")
        return DTensor.from_local(
            own, self._mesh, self._tokens, shape=like.shape, stride=like.stride()
        )

    def summed(self, own: Tensor) -> DTensor:
        placements: list[Placement] = [_WHOLE if p == _WHOLE else Partial() for p in self._tokens]
        parts = DTensor.from_local(own, self._mesh, placements)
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
    own = local.linear_cross_entropy(*shards.tensors, whole=shards.whole, **options)
    if reduction != "mean":
        return shards.of_tokens(own) if reduction == "none" else shards.summed(own)
    count = shards.summed((shards.tensors[2] != options.get("ignore_index", -100)).sum())
    return shards.summed(own / count.to_local().clamp(min=1))


def linear_log_probs(
    source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    if not _has_shards(source, weight, target, bias):
        return local.linear_log_probs(source, weight, target, bias, **options)
    shards = _Shards(source, weight, target, bias)
    own = local.linear_log_probs(*shards.tensors, whole=shards.whole, **options)
    return tuple(map(shards.of_tokens, own))
