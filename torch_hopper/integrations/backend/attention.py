"""SDPA, and `nn.MultiheadAttention`, which Dynamo leaves whole."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..._torch_internals import activation_memory_budget
from ...functional.attention import fmha
from ...functional.sdpa import scaled_dot_product_attention
from ...runtime.checks import HALVES
from ...specs.attention.kernels import MAX_HEAD_DIM
from .effects import can_merge, is_written_after
from .graph import arguments, constant, example, half_result, hint, is_call, replace, takes_ours

SOURCES = "query", "key", "value"
_LEAST_QUERIES = 8
"""Fewer are a step of decoding, where `fmha` is known to win only on many keys."""
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _suits(
    node: Node, queries: Any, head_dims: list[Any], masks: list[Any], dropout_p: Any
) -> bool:
    has_gradient = any(mask is not None and mask.requires_grad for mask in map(example, masks))
    fits = all(0 < hint(size) <= MAX_HEAD_DIM for size in head_dims)
    is_plain = isinstance(dropout_p, int | float) and 0 <= dropout_p < 1 and not has_gradient
    # Under a memory budget, the backward could draw another seed.
    may_redraw = dropout_p != 0 and (activation_memory_budget() < 1 or "custom" in node.meta)
    wins = is_plain and fits and not may_redraw and hint(queries) >= _LEAST_QUERIES
    return wins and can_merge([node])


def replace_sdpa(node: Node) -> None:
    if not is_call(node, F.scaled_dot_product_attention) or (result := half_result(node)) is None:
        return
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    call = arguments(node, names, dropout_p=0.0, is_causal=False, enable_gqa=False)
    call |= {name: constant(call[name]) for name in ("dropout_p", "scale")}
    # Our backward reads the result. And after a `transpose_`, its fake has another layout.
    if is_written_after(node, node):
        return
    query = call["query"].meta["example_value"]
    head_dims = [query.shape[-1], result.shape[-1]]
    if _suits(node, query.shape[-2], head_dims, [call["attn_mask"]], call["dropout_p"]):
        replace([node], attention_in_order, tuple(result.dim_order()), **call)


def attention_in_order(order: tuple[int, ...], **call: Any) -> Tensor:
    """With its dimensions in this order in memory, on which a later `view` may rely."""
    out = scaled_dot_product_attention(**call).permute(order).contiguous()
    return out.permute([order.index(dim) for dim in range(len(order))])


def multi_head_call(node: Node) -> dict[str, Any] | None:
    """Its arguments, if it is a 16-bit one."""
    if not is_call(node, F.multi_head_attention_forward) or not takes_ours(node):
        return None
    call = _MULTI_HEAD.bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return call.arguments if node.meta["example_value"][0].dtype in HALVES else None


def replace_multi_head_attention(node: Node) -> None:
    if not (call := multi_head_call(node)):
        return
    extras = "bias_k", "add_zero_attn", "use_separate_proj_weight", "static_k", "static_v"
    reads_weights = any(
        not is_call(user, operator.getitem) or (user.args[1] != 0 and user.users)
        for user in node.users
    )
    query = call["query"].meta["example_value"]
    if query.dim() != 3 or reads_weights or any(call[name] for name in extras):
        return
    heads, masks = constant(call["num_heads"]), [call["attn_mask"], call["key_padding_mask"]]
    dropout_p = constant(call["dropout_p"]) if call["training"] else 0.0
    # As in PyTorch, `is_causal` is a hint that only counts where the mask could be left out.
    causal = call["is_causal"] and masks[1] is None and not call["need_weights"]
    if _suits(node, query.shape[0], [query.shape[-1] // heads], masks, dropout_p):
        sources = [call[name] for name in SOURCES]
        sources = sources[:1] if len(set(sources)) == 1 else sources
        layers = [
            (call[f"{name}_proj_weight"], call[f"{name}_proj_bias"]) for name in ("in", "out")
        ]
        masks = [None, None] if causal else masks
        replace([node], multi_head_attention, sources, layers, *masks, heads, dropout_p, causal)


def multi_head_attention(
    sources: list[Tensor],
    layers: list[tuple[Tensor, Tensor | None]],
    mask: Tensor | None,
    padding: Tensor | None,
    heads: int,
    dropout_p: float,
    causal: bool,
) -> tuple[Tensor, None]:
    """`sources` are [length, batch, width]: query, key and value, or one that is all three."""
    (weight, bias), count, batch = layers[0], len(sources), sources[0].shape[1]
    biases = [None] * count if bias is None else bias.chunk(count)
    projected = map(F.linear, (x.transpose(0, 1) for x in sources), weight.chunk(count), biases)
    q, k, v = (x.unflatten(-1, (heads, -1)) for y in projected for x in y.chunk(3 // count, -1))
    terms = []
    if mask is not None:
        terms.append(_additive(mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads)), q))
    if padding is not None:
        terms.append(_additive(padding[:, None, None], q))
    scores_bias = sum(terms[1:], terms[0]) if terms else None
    out = fmha(q, k, v, bias=scores_bias, causal=causal, align="top_left", dropout_p=dropout_p)
    return F.linear(out.flatten(-2), *layers[1]).transpose(0, 1).contiguous(), None


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Here True hides a key."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
