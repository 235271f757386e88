"""`attn_implementation="hopper"` for transformers."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..._torch_internals import assert_async
from ...functional.described_attention import AttentionCall, attend, filled_slots
from ...runtime.checks import refuse
from . import documents
from .continuous_batching import allow_continuous_batching
from .experts import register_experts
from .hopper_mask import HopperMask, Sizes
from .layer_masks import mask_of_layer
from .masks import create_mask
from .model_files import eager_keywords

NAME = "hopper"
_UNSUPPORTED = ("output_attentions", "head_mask", "cache", "block_table", "block_indices")
"""Keywords that transformers' other implementations act on, and that no kernel takes."""


def register(max_documents: int = 256) -> None:
    """Makes "hopper" an `attn_implementation`, and an `experts_implementation`.

    Args:
        max_documents: a compiled graph cannot count the documents that `position_ids` pack into a
            batch. It has room for this many beyond one a row, and an assertion fails on more. With
            0 it takes the dense kernels.

    Example:
        >>> register()
        >>> model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="hopper")
    """
    if max_documents < 0:
        refuse("max_documents", max_documents, "at least 0")
    documents.max_documents = max_documents
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, create_mask)
    register_experts(NAME)
    allow_continuous_batching(NAME)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: HopperMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    heads_first: bool = True,
    **keywords: Any,
) -> tuple[Tensor, None]:
    q, k, v = query, key, value
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.shape[0] == 1 and k.shape[0] != 1:  # learned queries, which a batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    sizes = Sizes(q.shape[0], q.shape[1], k.shape[1], q.dtype, q.device)
    call = resolve(module, attention_mask, sizes, dropout, scaling, **keywords)
    return attend(call, q, k, v), None


def resolve(
    module: torch.nn.Module,
    attention_mask: HopperMask | Tensor | None,
    sizes: Sizes,
    /,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> AttentionCall:
    """What a layer's call of the attention function means. The mask keeps what layers share."""
    # Models forward all their keywords, so an unknown one is no fault in itself.
    for name, value in others.items():
        is_set = value is not None and value is not False
        if is_set and (name in _UNSUPPORTED or name in eager_keywords(type(module).__module__)):
            refuse(name, "given", f'left out with attn_implementation="{NAME}"; "eager" takes it')
    mask = mask_of_layer(module, attention_mask, sizes, is_causal, sliding_window)
    bias, lengths, cu_seqlens = mask.bias, mask.filled, None
    has_more = position_bias is not None or indices is not None or cu_seq_lens_q is not None
    if has_more and mask.has_only_ones():
        bias = None
    if lengths is not None and (has_more or dropout != 0 or torch.is_grad_enabled()):
        bias, lengths = filled_slots(lengths, mask.keys), None
    has_terms, apart = position_bias is not None or indices is not None, None
    if cu_seq_lens_q is not None:
        if cu_seq_lens_k is None:
            refuse("cu_seq_lens_k", None, "given beside cu_seq_lens_q")
        if bias is not None and mask.yields_under:
            _check_no_padding(mask, bias)
            bias = None
        if bias is None and not has_terms:
            cu_seqlens = cu_seq_lens_q.int(), cu_seq_lens_k.int()
        else:
            apart = documents.bias_of_bounds(mask, sizes, cu_seq_lens_q, cu_seq_lens_k)
    elif mask.may_be_packed:
        has_bias = has_terms or bias is not None
        bounds, apart = documents.find_documents(mask, sizes, position_ids, has_bias)
        cu_seqlens = None if bounds is None else (bounds, bounds)
    if apart is not None:
        bias = documents.in_chunks(mask, apart) if mask.chunk else _both(bias, apart)
    if position_bias is not None:
        bias = _both(bias, position_bias[..., : mask.keys])
    if indices is not None:
        bias = _both(bias, _selected(indices, mask.keys))
    return AttentionCall(
        keys=mask.keys,
        causal=mask.causal,
        window_size=mask.window_size,
        softmax_scale=scaling,
        softcap=softcap or 0.0,
        dropout_p=dropout,
        deterministic=bool(deterministic),
        sinks=s_aux if sinks is None else _checked(sinks, s_aux),
        bias=bias,
        cu_seqlens=cu_seqlens,
        cache_seqlens=lengths,
    )


def _check_no_padding(mask: HopperMask, bias: Tensor) -> None:
    if mask.has_only_ones() is False:
        refuse("a packed batch", "given with padding", "one whose attention_mask hides nothing")
    assert_async(bias.all(), "torch_hopper: a batch with cu_seq_lens_q must have no padding")


def _checked(sinks: Tensor, s_aux: Tensor | None) -> Tensor:
    if s_aux is not None:
        refuse("sinks", "given", "left out beside s_aux")
    if sinks.dim() != 1 and (sinks.dim() != 4 or sinks.shape[3] != 1):
        refuse("the shape of sinks", list(sinks.shape), "[heads] or [batch, heads, queries, 1]")
    return sinks


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Joins two biases, each of which is bool or additive."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype != torch.bool:
        first, second = second, first
    if first.dtype != torch.bool:
        return first + second
    return first & second if second.dtype == torch.bool else torch.where(first, second, -math.inf)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """Sparse attention's [batch, queries, top] choice of keys, as a bias. -1 chooses none."""
    if indices.dim() != 3:
        refuse("the shape of indices", list(indices.shape), "[batch, queries, chosen keys]")
    chosen = indices.new_zeros((*indices.shape[:2], keys + 2), dtype=torch.bool)
    return chosen.scatter(2, indices.long().clamp(-1, keys) + 1, True)[:, None, :, 1:-1]
