"""transformers' self-attention, from its projections through RoPE and the cache to its output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._torch_internals import are_transforms_active
from ...functional.rope import rope
from ...integrations.transformers import NAME
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.verdicts import Unsuitable
from .. import linears, norms
from ..linears import Projection
from ..norms import Norm
from .attention_plan import Plan, normalised_heads, plan_of
from .configs import attention_of

_ops = torch.ops.hopper


class Attention(NamedTuple):
    plan: Plan
    inputs: tuple[Projection, ...]
    output: Projection
    norms: tuple[Norm, ...]
    """Of the queries and of the keys, if there are any."""
    in_rope: tuple[tuple[str, Any], ...] | None
    """The options of `_split_heads`, if that op can do all that the norms and RoPE do."""


def describe(module: nn.Module, guard: Guard) -> Attention | None:
    if attention_of(guard.read(module, "config"), guard) != NAME:
        return None
    try:
        plan = plan_of(module, guard)
    except Unsuitable:
        return None
    *inputs, output = (linears.describe(guard.read(module, x), guard) for x in plan.projections)
    of_heads = tuple(norms.describe(guard.read(module, x), guard) for x in plan.norms)
    return Attention(plan, tuple(inputs), output, of_heads, _rope_options(plan, of_heads))


def _rope_options(plan: Plan, of_heads: tuple[Norm, ...]) -> tuple[tuple[str, Any], ...] | None:
    if plan.rope is None:
        return None
    options: tuple = (("interleaved", True),) if plan.rope.interleaved else ()
    if not of_heads:
        return options
    q, k = (norm.settings for norm in of_heads)
    if plan.norm_layout == "flat" or q is None or q != k or q.is_centred:
        return None
    return ("eps", q.eps), ("weight_offset", q.weight_offset), *options


def takes(attention: Attention, x: Tensor, keywords: dict[str, Any]) -> bool:
    """Whether `run` can serve this call."""
    plan = attention.plan
    if not linears.gemm_dtype(x) or x.dim() != 3 or any(name in keywords for name in plan.untried):
        return False
    return plan.rope is None or plan.rope.takes(keywords.get("position_embeddings"))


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


def _heads(attention: Attention, x: Tensor, tables: Any) -> tuple[Tensor, Tensor, Tensor]:
    plan, inputs, in_rope = attention.plan, attention.inputs, attention.in_rope
    group, widths = linears.find_together(inputs), plan.widths()
    # Pruning, or tensor parallelism, may have given the weights another number of heads.
    if group and len(group) == 3 and [found.slot[0].shape[0] for found in group] != widths:
        group = None
    flat = [linears.project(group, x)] if group else [linears.apply(layer, x) for layer in inputs]
    modules = [norm.module for norm in attention.norms]
    if plan.rope is None:
        return normalised_heads(plan, modules, flat)
    cos, sin = plan.rope.angles(tables[0]), plan.rope.angles(tables[1])
    weights: list[Any] = [norms.weight_of(norm) for norm in attention.norms]
    is_as_planned = [part.shape[-1] for part in flat] in (widths, [sum(widths)])
    if in_rope is None or not is_as_planned or any(weight is None for weight in weights):
        q, k, v = normalised_heads(plan, modules, flat)
        q, k = [rope(t, cos, sin, interleaved=plan.rope.interleaved) for t in (q, k)]
        return q, k, v
    qkv, options = flat[0] if len(flat) == 1 else torch.cat(flat, -1), dict(in_rope)
    heads = [plan.heads, plan.kv_heads, plan.kv_heads]
    if weights and qkv.requires_grad and not are_transforms_active():
        return _SplitKeepingValues.apply(qkv, cos, sin, *weights, heads, options)
    return _ops._split_heads.default(qkv, cos, sin, *(weights or (None, None)), heads, **options)


def run(
    module: Any,
    attention: Attention,
    x: Tensor,
    residual: Tensor | None,
    /,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    cache: Any = None,
    past_key_values: Any = None,
    **keywords: Any,
) -> Tensor:
    plan, cache = attention.plan, past_key_values if cache is None else cache
    q, k, v = _heads(attention, x, position_embeddings)
    if cache is not None:
        more = {"kwargs": keywords} if plan.cache_takes_keywords else {}
        k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), module.layer_idx, **more)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    options = {**keywords, **dict(plan.options), "heads_first": False}
    if plan.has_sinks:
        options["s_aux"] = module.sinks
    out, _ = ALL_ATTENTION_FUNCTIONS[NAME](module, q, k, v, attention_mask, **options)
    return linears.apply(attention.output, out.flatten(2), residual)


class FusedAttention(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        attention = None if args else bound(self, describe)
        if attention is None or not takes(attention, hidden_states, keywords):
            return super().forward(hidden_states, *args, **keywords)
        return run(self, attention, hidden_states, None, **keywords), None
