"""From projections to attention's heads: their norms, RoPE, and the joining of two streams."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..functional.attention import new_seed
from ..functional.described_attention import AttentionCall, attend
from ..ops.rope.concatenate import takes_widths
from ..ops.rope.joined import is_taken
from ..reference import rope as reference
from ..runtime.checks import HALVES
from .norm import AnyNorm, Norm, normalise

_ops = torch.ops.hopper
_ATTENTION_OPTIONS = (
    "softmax_scale",
    "causal",
    "window_size",
    "softcap",
    "dropout_p",
    "deterministic",
)


class Angles(NamedTuple):
    cos: Tensor
    """[length, pairs], or [batch, length, pairs]."""
    sin: Tensor
    interleaved: bool = False
    start: int = 0
    """The first element of a head that rotates."""
    is_full: bool = False
    """Whether the tables have an entry for each element, and not for each pair."""

    @property
    def pairs(self) -> int:
        return self.cos.shape[-1] // (1 + self.is_full)

    @property
    def are_learned(self) -> bool:
        """No kernel gives their gradient."""
        return torch.is_grad_enabled() and (self.cos.requires_grad or self.sin.requires_grad)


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


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """RoPE alone, on [batch, length, heads, D]."""
    if angles.are_learned:
        how = reference.Settings(angles.interleaved, 0.0, 0.0, angles.start, angles.is_full)
        return reference.forward(x, angles.cos, angles.sin, None, how).to(x.dtype)
    (*_, heads, width), start, stop = x.shape, angles.start, angles.start + 2 * angles.pairs
    if is_taken([heads], width, angles.pairs, start, False) or (start, stop) == (0, width):
        return _in_one_pass([Stream(x.flatten(2))], [heads, 0, 0], angles, {})[0]
    before, turning, after = x.split_with_sizes([start, stop - start, width - stop], -1)
    return torch.cat([before, rotate(turning, angles._replace(start=0)), after], -1)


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
        heads.append(x if angles is None or not count or index == 2 else rotate(x, angles))
    return heads


def _norm_options(streams: Sequence[Stream]) -> dict[str, Any] | None:
    """Those of `_joined_heads`, if that op can do all that the norms do."""
    norms: list[Any] = [norm for stream in streams for norm in stream.norms if norm is not None]
    if not norms:
        return {}
    if any(stream.is_flat != streams[0].is_flat for stream in streams):
        return None
    if not all(isinstance(norm, Norm) and not norm.is_centred for norm in norms):
        return None
    offsets = [norm.weight_offset for norm in norms if norm.weight is not None] or [0.0]
    is_alike = all(norm.eps == norms[0].eps for norm in norms) and min(offsets) == max(offsets)
    options = {"eps": norms[0].eps, "weight_offset": offsets[0], "is_flat": streams[0].is_flat}
    return options if is_alike else None


def _in_one_pass(
    streams: Sequence[Stream], counts: list[int], angles: Angles | None, options: dict[str, Any]
) -> Sequence[Tensor]:
    first, second = [*(stream.projected for stream in streams), None][:2]
    assert first is not None

    def weight_of(norm: Any, count: int) -> Tensor | None:
        if norm is None or norm.weight is not None:
            return None if norm is None else norm.weight
        width = first.shape[2] // sum(counts) * (count if options["is_flat"] else 1)
        return first.new_full((width,), 1 - options["weight_offset"])

    weights = [weight for stream in streams for weight in map(weight_of, stream.norms, counts)]
    tables = [first.new_empty(0)] * 2
    if angles is not None:  # the backward would otherwise copy strided tables again
        tables = [t if t.stride(-1) == 1 else t.contiguous() for t in (angles.cos, angles.sin)]
        options = {**options, "interleaved": angles.interleaved, "start": angles.start}
        options["has_full_tables"] = angles.is_full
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
    pairs, start = (0, 0) if angles is None else (angles.pairs, angles.start)
    has_work = bool(options) or angles is not None or len(streams) > 1
    are_alike = len(streams) <= 2 and streams[-1].projected.dtype == first.dtype
    form = first.shape[-1] // sum(counts), pairs, start, streams[0].is_flat
    suits = are_alike and is_taken(counts, *form) and (angles is None or not angles.are_learned)
    if options is not None and has_work and suits:
        heads = _in_one_pass(streams, list(counts), angles, options)
    else:
        heads = _one_by_one(streams, counts, angles)
    return tuple(x if count else None for x, count in zip(heads, counts, strict=True))


class _SplitHeads(torch.autograd.Function):
    """Along the last dimension. PyTorch would join the strided gradients at half the speed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: list[int]) -> Any:
        return x.split_with_sizes(widths, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _ops._concatenate_heads.default(*grads), None


def latent_heads(
    q: Tensor, kv: Tensor, shared_key: Tensor, angles: Angles
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of DeepSeek-V2 (arXiv:2405.04434), where only the end of a head rotates.

    Args:
        kv: [batch, length, heads, the key's start and then the value].
        shared_key: [batch, length, the end of every head's key].
    """
    q, widths = rotate(q, angles), [angles.start, kv.shape[-1] - angles.start]
    end = rotate(shared_key.unsqueeze(2), angles._replace(start=0)).expand(*kv.shape[:3], -1)
    if are_transforms_active() or end.dtype != kv.dtype or not takes_widths(*widths, end.shape[-1]):
        k, v = kv.split_with_sizes(widths, -1)
        return q, torch.cat([k, end], -1), v
    k, v = _SplitHeads.apply(kv, widths)
    return q, _ops._concatenate_heads.default(k, end), v


class _JoinedAttention(torch.autograd.Function):
    """Its backward writes the heads' gradients side by side, for the projection's GEMMs."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, q: Any, bias: Any, seed: Any, counts: Any, options: dict
    ) -> Any:
        own, k, v = _unflattened(projected, counts)
        tensors = own if q is None else q, k, v
        out, lse = _ops.fmha.default(*tensors, None, bias, None, seed, **options)
        ctx.save_for_backward(projected, q, out, lse, bias, seed)
        ctx.counts, ctx.options = counts, options
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        projected, q, out, lse, bias, seed = ctx.saved_tensors
        own, k, v = _unflattened(projected, ctx.counts)
        tensors = grad_out, own if q is None else q, k, v, out, lse
        joined, of_q = _ops._fmha_joined_backward.default(
            *tensors, q is None, bias, None, seed, **ctx.options
        )
        return joined.flatten(2), of_q, None, None, None, None


def attend_joined(
    call: AttentionCall, projected: Tensor, counts: Sequence[int], q: Tensor | None = None
) -> Tensor:
    """`attend` on the heads that `projected` holds. With `q` apart, its count is 0."""
    own, k, v = _unflattened(projected, counts)
    is_usual = call.sinks is None and call.cu_seqlens is None and call.cache_seqlens is None
    is_usual = is_usual and call.keys == k.shape[1] and (q is None or q.dtype == k.dtype)
    is_usual = (
        is_usual and k.dtype in HALVES and not (call.bias is not None and call.bias.requires_grad)
    )
    is_recorded = projected.requires_grad and torch.is_grad_enabled()
    if not (is_usual and is_recorded) or are_transforms_active():
        return attend(call, own if q is None else q, k, v)
    options = {name: getattr(call, name) for name in _ATTENTION_OPTIONS}
    seed = new_seed(projected, call.dropout_p)
    return _JoinedAttention.apply(projected, q, call.bias, seed, list(counts), options)
