"""From projections to attention's heads: their norms, RoPE, and the joining of two streams."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..functional.rope import rope
from ..ops.rope.joined import can_rotate
from .norm import AnyNorm, Norm, normalise

_ops = torch.ops.hopper


class Angles(NamedTuple):
    cos: Tensor
    """[length, pairs], or [batch, length, pairs]."""
    sin: Tensor
    interleaved: bool = False
    start: int = 0
    """The first element of a head that rotates."""


class Stream(NamedTuple):
    projected: Tensor
    """[batch, length, all heads' elements]."""
    norms: tuple[AnyNorm | None, ...] = (None, None, None)
    """Of q, k and v."""
    is_flat: bool = False
    """Whether a norm is over all of a token's heads, and not over each."""


class _KeepingValues(torch.autograd.Function):
    """The backward of the norms keeps the stream alive anyway, so the values stay a view of it."""

    @staticmethod
    def forward(ctx: Any, heads: list[int], options: dict, stream: Tensor, *shared: Any) -> Any:
        ctx.options, ctx.length = options, stream.shape[1]
        ctx.save_for_backward(stream, None, *shared)
        q, k, _ = _ops._joined_heads.default(stream, None, *shared, heads, False, **options)
        return q, k, _unflattened(stream, heads)[2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        of_stream, _, *of_weights = _ops._joined_heads_backward.default(
            *grads, *ctx.saved_tensors, [ctx.length], **ctx.options
        )
        return None, None, of_stream, None, None, *of_weights


def _unflattened(projected: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    heads = projected.unflatten(-1, (sum(counts), projected.shape[-1] // sum(counts)))
    return heads.split_with_sizes(list(counts), -2)


def _rotated(x: Tensor, angles: Angles) -> Tensor:
    cos, sin, interleaved, start = angles
    if start == 0:
        return rope(x, cos, sin, interleaved=interleaved)
    still, turning = x.split_with_sizes([start, x.shape[-1] - start], -1)
    return torch.cat([still, rope(turning, cos, sin, interleaved=interleaved)], -1)


def _one_by_one(streams: Sequence[Stream], counts: Sequence[int], angles: Angles | None) -> list:
    def normalised(stream: Stream, norm: AnyNorm | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        return normalise(norm, x.flatten(2)).view(x.shape) if stream.is_flat else normalise(norm, x)

    heads, pieces = [], [_unflattened(stream.projected, counts) for stream in streams]
    for index, count in enumerate(counts):
        parts = [
            normalised(stream, stream.norms[index] if count else None, piece[index])
            for stream, piece in zip(streams, pieces, strict=True)
        ]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        heads.append(_rotated(x, angles) if angles and count and index < 2 else x)
    return heads


def _norm_options(streams: Sequence[Stream]) -> dict[str, Any] | None:
    """Those of `_joined_heads`, if that op can do all that the norms do."""
    norms: list[Any] = [norm for stream in streams for norm in stream.norms if norm is not None]
    if not norms:
        return {}
    if any(stream.is_flat for stream in streams):
        return None
    if not all(isinstance(norm, Norm) and not norm.is_centred for norm in norms):
        return None
    offsets = [norm.weight_offset for norm in norms if norm.weight is not None] or [0.0]
    is_alike = all(norm.eps == norms[0].eps for norm in norms) and min(offsets) == max(offsets)
    return {"eps": norms[0].eps, "weight_offset": offsets[0]} if is_alike else None


def _in_one_pass(
    streams: Sequence[Stream], counts: list[int], angles: Angles | None, options: dict[str, Any]
) -> Sequence[Tensor]:
    first, second = [*(stream.projected for stream in streams), None][:2]
    assert first is not None

    def weight_of(norm: Any) -> Tensor | None:
        if norm is None or norm.weight is not None:
            return None if norm is None else norm.weight
        return first.new_full((first.shape[2] // sum(counts),), 1 - options["weight_offset"])

    weights = [weight_of(norm) for stream in streams for norm in stream.norms]
    tables = [first.new_empty(0)] * 2
    if angles is not None:  # the backward would otherwise copy strided tables again
        tables = [t if t.stride(-1) == 1 else t.contiguous() for t in (angles.cos, angles.sin)]
        options = {**options, "interleaved": angles.interleaved, "start": angles.start}
    shared = *tables, *weights, *[None] * (6 - len(weights))
    keeps_stream = second is None and any(weight is not None for weight in weights[:2])
    if keeps_stream and weights[2] is None and first.requires_grad and not are_transforms_active():
        return _KeepingValues.apply(counts, options, first, *shared)
    return _ops._joined_heads.default(first, second, *shared, counts, True, **options)


def split_heads(
    streams: Sequence[Stream], counts: Sequence[int], angles: Angles | None = None
) -> tuple[Any, ...]:
    """q, k and v, as [batch, all streams' tokens, heads, D]. One without heads is None."""
    options, first = _norm_options(streams), streams[0].projected
    pairs, start = (0, 0) if angles is None else (angles.cos.shape[-1], angles.start)
    has_work = bool(options) or angles is not None or len(streams) > 1
    is_taken = len(streams) <= 2 and can_rotate(first.shape[-1] // sum(counts), pairs, start)
    is_taken = is_taken and all(stream.projected.dtype == first.dtype for stream in streams)
    if options is not None and has_work and is_taken:
        heads = _in_one_pass(streams, list(counts), angles, options)
    else:
        heads = _one_by_one(streams, counts, angles)
    return tuple(x if count else None for x, count in zip(heads, counts, strict=True))


def latent_heads(
    q: Tensor, kv: Tensor, shared_key: Tensor, angles: Angles
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of DeepSeek-V2 (arXiv:2405.04434), where only the end of a head rotates.

    Args:
        kv: [batch, length, heads, the key's start and then the value].
        shared_key: [batch, length, the end of every head's key].
    """
    q = split_heads([Stream(q.flatten(2))], (q.shape[2], 0, 0), angles)[0]
    k, v = kv.split_with_sizes([angles.start, kv.shape[-1] - angles.start], -1)
    end = _rotated(shared_key.unsqueeze(2), angles._replace(start=0))
    return q, torch.cat([k, end.expand(*k.shape[:3], -1)], -1), v
