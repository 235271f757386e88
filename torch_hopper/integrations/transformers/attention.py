"""`attn_implementation="hopper"` for transformers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...functional.attention import fmha, fmha_kvcache, fmha_varlen
from ...runtime.checks import refuse
from ...specs.attention.kernels import MAX_HEAD_DIM
from .documents import find_documents
from .experts import register_experts
from .hopper_mask import HopperMask
from .masks import create_mask
from .model_files import eager_keywords, marks_causal_layers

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
    AttentionInterface.register(NAME, partial(_attention, max_documents=max_documents))
    AttentionMaskInterface.register(NAME, create_mask)
    register_experts(NAME)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: HopperMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    max_documents: int,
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
    heads_first: bool = True,
    **others: Any,
) -> tuple[Tensor, None]:
    model_file = type(module).__module__
    # Models forward all their keywords, so an unknown one is no fault in itself.
    for name in (*_UNSUPPORTED, *eager_keywords(model_file)):
        if others.get(name) is not None and others[name] is not False:
            refuse(name, "given", f'left out with attn_implementation="{NAME}"; "eager" takes it')
    q, k, v = (t.transpose(1, 2) if heads_first else t for t in (query, key, value))
    if attention_mask is None and is_causal is None:
        is_causal = marks_causal_layers(model_file) and getattr(module, "is_causal", True)
    mask = _described(attention_mask, q, k, bool(is_causal), sliding_window)
    if mask.keys != k.shape[1]:
        k, v = k[:, : mask.keys], v[:, : mask.keys]
    is_plain = dropout == 0 and position_bias is None and indices is None and cu_seq_lens_q is None
    if mask.filled is not None and not (is_plain and _is_decoding(q, k, v)):
        mask = mask.with_filled_as_bias()
    bias = _both(mask.bias, None if position_bias is None else position_bias[..., : mask.keys])
    if indices is not None:
        bias = _both(bias, _selected(indices, mask.keys))

    bounds: tuple[Tensor, Tensor] | None
    if cu_seq_lens_q is not None:
        if bias is not None:
            refuse("a packed batch", "given", "without padding, a custom mask or a position bias")
        if cu_seq_lens_k is None:
            refuse("cu_seq_lens_k", None, "given beside cu_seq_lens_q")
        bounds = cu_seq_lens_q.int(), cu_seq_lens_k.int()
    else:
        documents = find_documents(mask, q, position_ids, max_documents, bias is not None)
        bounds = None if documents.bounds is None else (documents.bounds, documents.bounds)
        bias = _both(bias, documents.bias)

    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "causal": mask.causal,
        "window_size": mask.window_size,
        "softcap": softcap or 0.0,
    }
    training: dict[str, Any] = {"dropout_p": dropout, "deterministic": bool(deterministic)}
    if sinks is not None and sinks.dim() == 1 and s_aux is None:
        s_aux, sinks = sinks, None
    if bounds is not None:
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        packed = *rows, *bounds, rows[0].shape[0], rows[1].shape[0]
        out, lse = fmha_varlen(*packed, sinks=s_aux, **options | training, return_lse=True)
        out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    elif bias is None and dropout == 0 and _is_decoding(q, k, v):
        lengths = mask.filled
        if lengths is None:
            lengths = q.new_full(q.shape[:1], k.shape[1], dtype=torch.int32)
        out, lse = fmha_kvcache(q, k, v, lengths, s_aux, **options, return_lse=True)
    else:
        out, lse = fmha(q, k, v, s_aux, bias, **options, **training, return_lse=True)
    return (out if sinks is None else _with_sinks(out, lse, sinks)), None


def _described(
    mask: HopperMask | Tensor | None, q: Tensor, k: Tensor, causal: bool, window: int | None
) -> HopperMask:
    """A mask says everything, as it does in eager attention. Without one, the layer does."""
    if isinstance(mask, HopperMask):
        has_band = mask.causal or mask.window_size != (-1, -1)
        if mask.shape[3] == k.shape[1] and (mask.shape[2] == q.shape[1] or not has_band):
            return mask
        mask = mask.as_tensor()  # it was made for other lengths, and may broadcast
    like = (q.shape[0], 1, q.shape[1], k.shape[1]), q.dtype, q.device
    if mask is None:
        # A layer that is not causal gets no mask only where its window hides nothing.
        left = window - 1 if window and causal else -1
        return HopperMask(*like, causal=causal, window_size=(left, -1))
    if mask.dim() != 4:
        refuse("the shape of the attention mask", list(mask.shape), "of 4 dimensions")
    return HopperMask(*like, bias=mask[..., : k.shape[1]])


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


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Scales each row by the share that its own sink leaves. The kernels take one for each head."""
    if sinks.dim() != 4 or sinks.shape[3] != 1:
        refuse("the shape of sinks", list(sinks.shape), "[heads] or [batch, heads, queries, 1]")
    share = torch.sigmoid(lse.unsqueeze(3) - sinks).transpose(1, 2)
    return (out * share).to(out.dtype)


def _is_decoding(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """`fmha_kvcache` splits the keys among the SMs, which one query alone would leave idle."""
    is_one_step = q.shape[1] == 1 and k.shape[1] > 1
    fits = max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM
    return is_one_step and fits and not torch.is_grad_enabled()
