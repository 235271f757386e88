"""Self-attention's projections, with the norms and the RoPE of its queries and keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..functional.rope import rope
from . import linear
from .heads import Angles, latent_heads
from .linear import AnyLinear
from .norm import AnyNorm, Norm, normalise

_ops = torch.ops.hopper


class Rope(NamedTuple):
    interleaved: bool
    repeats: str
    """How the tables hold each angle: in both "halves", in "pairs", or "once"."""
    width: int
    """Of the tables."""

    def angles(self, table: Tensor) -> Tensor:
        if self.repeats == "halves":
            return table[..., : self.width // 2]
        return table[..., ::2] if self.repeats == "pairs" else table


class HeadLayout(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    norm_input: str | None = None
    """All heads "flat", or each head, with "tokens first" or "heads first"."""
    rope: Rope | None = None
    is_gated: bool = False
    """Whether each head's query is followed by a gate for its output, in a layer of their own."""
    latent_width: int = 0
    """Of the vector from which latent attention projects a token's keys and values."""

    def widths(self) -> list[int]:
        return [count * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]


class Heads(NamedTuple):
    """What makes the queries, the keys and the values."""

    layout: HeadLayout
    projections: tuple[AnyLinear, ...]
    """One for each, or one for all. Latent attention has one or two for the queries, and then two
    for the keys and values."""
    norms: tuple[AnyNorm, ...] = ()
    """Of the queries and of the keys. In latent attention, each lies between two projections."""


class Attention(NamedTuple):
    heads: Heads
    output: AnyLinear


def normalised_heads(
    layout: HeadLayout, norms: Sequence[AnyNorm], flat: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """From the projections' outputs, as [batch, length, heads, D]."""
    q, k, v = flat if len(flat) == 3 else flat[0].split(layout.widths(), -1)
    if layout.norm_input == "flat":
        q, k = normalise(norms[0], q), normalise(norms[1], k)
    q, k, v = [tensor.unflatten(-1, (-1, layout.head_dim)) for tensor in (q, k, v)]
    if layout.norm_input == "heads first":
        q, k = [
            normalise(norms[i], t.transpose(1, 2)).transpose(1, 2) for i, t in enumerate((q, k))
        ]
    elif layout.norm_input == "tokens first":
        q, k = normalise(norms[0], q), normalise(norms[1], k)
    return q, k, v


class _SplitKeepingValues(torch.autograd.Function):
    """The backward of the norms keeps `qkv` alive anyway, so the values stay a view of it."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        heads: list[int],
        options: dict[str, Any],
    ) -> Any:
        others, ctx.options, width = (cos, sin, q_weight, k_weight), options, q_weight.shape[0]
        ctx.save_for_backward(qkv, *others)
        qk, v = qkv.split_with_sizes([(heads[0] + heads[1]) * width, heads[2] * width], -1)
        q, k, _ = _ops._split_heads.default(qk, *others, [*heads[:2], 0], **options)
        return q, k, v.unflatten(-1, (heads[2], width))

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> Any:
        gradient, *of_weights = _ops._split_heads_backward.default(
            grad_q, grad_k, grad_v, *ctx.saved_tensors, **ctx.options
        )
        return gradient, None, None, *of_weights, None, None


def _norm_options(heads: Heads) -> dict[str, Any] | None:
    """Those of `_split_heads`, if that op can do all that the norms do."""
    if not heads.norms:
        return {}
    q, k = heads.norms
    if heads.layout.norm_input == "flat" or not (isinstance(q, Norm) and isinstance(k, Norm)):
        return None
    is_alike = q.eps == k.eps and q.weight_offset == k.weight_offset
    is_rms = not (q.is_centred or k.is_centred)
    return {"eps": q.eps, "weight_offset": q.weight_offset} if is_alike and is_rms else None


def _projected(layers: Sequence[Any], widths: list[int], x: Tensor) -> list[Tensor]:
    # Pruning, or tensor parallelism, may have given the weights another number of heads.
    if linear.fit_one_op(layers) and [layer.weight.shape[0] for layer in layers] == widths:
        return [linear.project(layers, x)]
    return [linear.apply(layer, x) for layer in layers]


def queries_and_gates(layout: HeadLayout, both: Tensor) -> tuple[Tensor, ...]:
    return both.unflatten(-1, (-1, 2, layout.head_dim)).unbind(-2)


def gated(attended: Tensor, gate: Tensor) -> Tensor:
    is_taken = attended.dtype == gate.dtype == linear.gemm_dtype(gate) and linear.is_plain(attended)
    if is_taken and attended.shape == gate.shape and gate.shape[-1] % 8 == 0:
        return _ops._output_gate.default(attended, gate)
    return attended * gate.sigmoid()


def _gated_heads(heads: Heads, x: Tensor, tables: Any) -> tuple[Tensor, ...]:
    """RoPE's kernel reads the queries between their gates."""
    layout, x = heads.layout, linear.narrowed(x)
    q, gate = queries_and_gates(layout, linear.apply(heads.projections[0], x))
    others = _projected(heads.projections[1:], layout.widths()[1:], x)
    k, v = others if len(others) == 2 else others[0].chunk(2, -1)
    if layout.rope is None or (options := _norm_options(heads)) is None:
        q, k, v = normalised_heads(layout, heads.norms, [q.flatten(2), k, v])
        weights, options = [None, None], {}
    else:
        k, v = [tensor.unflatten(-1, (-1, layout.head_dim)) for tensor in (k, v)]
        weights = [norm.weight for norm in heads.norms] or [None, None]  # type: ignore[union-attr, misc]
    if layout.rope is not None:
        cos, sin = layout.rope.angles(tables[0]), layout.rope.angles(tables[1])
        q = rope(q, cos, sin, weights[0], interleaved=layout.rope.interleaved, **options)
        k = rope(k, cos, sin, weights[1], interleaved=layout.rope.interleaved, **options)
    return q, k, v, gate


def latent_projections(heads: Heads, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors that `latent_heads` takes."""
    layout, (*of_queries, down, up), norms = heads
    q = linear.apply(of_queries[0], x)
    if of_queries[1:]:
        q = linear.apply(of_queries[1], normalise(norms[0], q))
    both, width = linear.apply(down, x), layout.latent_width
    latent, shared_key = both.split_with_sizes([width, both.shape[-1] - width], -1)
    q, kv = q.unflatten(-1, (-1, layout.head_dim)), linear.apply(up, normalise(norms[-1], latent))
    return q, kv.unflatten(-1, (q.shape[2], -1)), shared_key


def _latent_heads(heads: Heads, x: Tensor, tables: Any) -> tuple[Tensor, ...]:
    rope, (q, kv, shared_key) = heads.layout.rope, latent_projections(heads, linear.narrowed(x))
    assert rope
    cos, sin, start = *map(rope.angles, tables), q.shape[-1] - shared_key.shape[-1]
    return latent_heads(q, kv, shared_key, Angles(cos, sin, rope.interleaved, start))


def make_heads(heads: Heads, x: Tensor, tables: Any) -> tuple[Tensor, ...]:
    """q, k, v and any gate, as [batch, length, heads, D]. `tables` is RoPE's cosines and sines."""
    if heads.layout.latent_width:
        return _latent_heads(heads, x, tables)
    if heads.layout.is_gated:
        return _gated_heads(heads, x, tables)
    layout, widths = heads.layout, heads.layout.widths()
    flat, options = _projected(heads.projections, widths, x), _norm_options(heads)
    if layout.rope is None:
        return normalised_heads(layout, heads.norms, flat)
    cos, sin = layout.rope.angles(tables[0]), layout.rope.angles(tables[1])
    if options is None or [part.shape[-1] for part in flat] not in (widths, [sum(widths)]):
        q, k, v = normalised_heads(layout, heads.norms, flat)
        q, k = [rope(t, cos, sin, interleaved=layout.rope.interleaved) for t in (q, k)]
        return q, k, v
    if layout.rope.interleaved:
        options["interleaved"] = True
    qkv = flat[0] if len(flat) == 1 else torch.cat(flat, -1)
    counts = [layout.heads, layout.kv_heads, layout.kv_heads]
    weights = [norm.weight for norm in heads.norms if isinstance(norm, Norm)]
    if weights and qkv.requires_grad and not are_transforms_active():
        return _SplitKeepingValues.apply(qkv, cos, sin, *weights, counts, options)
    return _ops._split_heads.default(qkv, cos, sin, *(weights or (None, None)), counts, **options)
