"""`nn.MultiheadAttention`, whose one call hides all its steps."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import suits

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_EXTRAS = "bias_k", "static_k", "static_v"


class MultiHeadCall(NamedTuple):
    sources: list[Tensor]
    """[length, batch, width]: query, key and value, or one that is all three."""
    layers: list[tuple[Tensor, Any]]
    mask: Tensor | None
    padding: Tensor | None
    heads: int
    dropout_p: float
    causal: bool


def suitable_call(args: tuple, keywords: dict, reads_weights: bool) -> MultiHeadCall | None:
    """If `multi_head_attention` does the same, and wins."""
    bound = _SIGNATURE.bind(*args, **keywords)
    bound.apply_defaults()
    call, query = bound.arguments, bound.arguments["query"]
    has_extras = any(call[name] is not None for name in _EXTRAS) or call["add_zero_attn"]
    if call["need_weights"] and reads_weights:
        return None
    if query.dim() != 3 or has_extras or call["use_separate_proj_weight"]:
        return None
    heads, masks = int(call["num_heads"]), [call["attn_mask"], call["key_padding_mask"]]
    dropout_p = float(call["dropout_p"]) if call["training"] else 0.0
    if not suits(query.shape[0], [query.shape[-1] // heads], masks, dropout_p):
        return None
    # As in PyTorch, `is_causal` is a hint that only counts where the mask could be left out.
    causal = call["is_causal"] and masks[1] is None and not call["need_weights"]
    sources = [call[name] for name in ("query", "key", "value")]
    sources = sources[:1] if sources[0] is sources[1] is sources[2] else sources
    layers = [(call[f"{name}_proj_weight"], call[f"{name}_proj_bias"]) for name in ("in", "out")]
    mask, padding = [None, None] if causal else masks
    return MultiHeadCall(sources, layers, mask, padding, heads, dropout_p, causal)


def multi_head_attention(call: MultiHeadCall) -> tuple[Tensor, None]:
    sources, layers, mask, padding, heads, dropout_p, causal = call
    (weight, bias), count = layers[0], len(sources)
    terms = []
    if mask is not None:
        terms.append(_additive(mask if mask.dim() == 2 else mask.unflatten(0, (-1, heads)), weight))
    if padding is not None:
        terms.append(_additive(padding[:, None, None], weight))
    weights, biases = [
        x.chunk(3) if count > 1 and x is not None else [x] * 3 for x in (weight, bias)
    ]
    projected = map(F.linear, (x.transpose(0, 1) for x in sources), weights, biases)
    q, k, v = [
        x.unflatten(-1, (heads, -1)).transpose(1, 2)
        for y in projected
        for x in y.chunk(3 // count, -1)
    ]
    scores_bias = sum(terms[1:], terms[0]) if terms else None
    out = F.scaled_dot_product_attention(q, k, v, scores_bias, dropout_p, causal)
    return F.linear(out.transpose(1, 2).flatten(-2), *layers[1]).transpose(0, 1).contiguous(), None


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Here True hides a key."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
