"""`attn_implementation="hopper"` for transformers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..functional.attention import fmha, fmha_kvcache, fmha_varlen
from ..ops.checks import refuse
from ..specs.attention import MAX_HEAD_DIM
from ._transformers_masks import HopperMask, can_read, create_mask

_NAME = "hopper"
_UNSUPPORTED = ("output_attentions", "head_mask", "cache", "indices", "block_indices")
"""Models forward all their keywords. These would change the result, and no kernel takes them."""


def register(max_documents: int = 256) -> None:
    """Makes "hopper" an `attn_implementation`.

    A compiled graph cannot count the documents that `position_ids` pack into a batch, so it has
    room for `max_documents` beyond one a row, and fails on more. With 0 it takes the dense kernels.
    """
    if max_documents < 0:
        refuse("max_documents", max_documents, "at least 0")
    AttentionInterface.register(_NAME, partial(_attention, max_documents=max_documents))
    AttentionMaskInterface.register(_NAME, create_mask)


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None and keywords[name] is not False:
            refuse(name, "given", f'left out with attn_implementation="{_NAME}"; "eager" takes it')
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mask = _described(attention_mask, module, q.shape[1], k.shape[1], keywords)
    if mask.keys != k.shape[1]:
        k, v = k[:, : mask.keys], v[:, : mask.keys]
    bias = _with_position_bias(mask.padding, position_bias, mask.keys)
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "causal": mask.causal,
        "window_size": mask.window_size,
        "softcap": softcap or 0.0,
    }
    if (
        bias is None
        and dropout == 0
        and _is_decoding(q, k, v)
        and keywords.get("cu_seq_lens_q") is None
    ):
        lengths = q.new_full(q.shape[:1], k.shape[1], dtype=torch.int32)
        return fmha_kvcache(q, k, v, lengths, s_aux, **options), None

    options.update(sinks=s_aux, dropout_p=dropout, deterministic=bool(deterministic))
    bounds = _documents(mask, q, keywords, max_documents)
    if bounds is None:
        return fmha(q, k, v, bias=bias, **options), None
    if bias is not None:
        refuse("a packed batch", "given", "without padding, a custom mask or a position bias")
    rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = fmha_varlen(*rows, *bounds, rows[0].shape[0], rows[1].shape[0], **options)
    return out.unflatten(0, q.shape[:2]), None


def _described(
    mask: HopperMask | Tensor | None,
    module: torch.nn.Module,
    queries: int,
    keys: int,
    keywords: dict,
) -> HopperMask:
    """A mask says everything, as it does in eager attention. Without one, the layer does."""
    if isinstance(mask, HopperMask):
        return mask
    if mask is not None:
        if mask.dim() != 4:
            refuse("the shape of the attention mask", list(mask.shape), "of 4 dimensions")
        return HopperMask(False, (-1, -1), keys, mask[..., :keys])
    causal = keywords.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    reach = (keywords.get("sliding_window") or 0) - 1
    return HopperMask(bool(causal), (reach, reach), keys)


def _with_position_bias(mask: Tensor | None, bias: Tensor | None, keys: int) -> Tensor | None:
    if bias is None:
        return mask
    bias = bias[..., :keys]
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _is_decoding(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """`fmha_kvcache` splits the keys among the SMs, which one query alone would leave idle."""
    is_one_step = q.shape[1] == 1 and k.shape[1] > 1
    fits = max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM
    return is_one_step and fits and not torch.is_grad_enabled()


def _documents(
    mask: HopperMask, q: Tensor, keywords: dict, max_documents: int
) -> tuple[Tensor, Tensor] | None:
    """The bounds of queries and keys in the flattened batch, if it is packed."""
    if keywords.get("cu_seq_lens_q") is not None:
        return keywords["cu_seq_lens_q"].int(), keywords["cu_seq_lens_k"].int()
    if not mask.may_be_packed:
        return None
    bounds = mask.bounds
    if bounds is None:
        starts, positions = mask.starts, keywords.get("position_ids")
        # Some models keep their positions from the mask function, and all do beside a cache.
        if starts is None and positions is not None and positions.shape[1:] == q.shape[1:2]:
            starts = (positions.diff() != 1).expand(q.shape[0], -1)
        if starts is None:
            return None
        bounds = _bounds(starts, max_documents)
        if can_read(bounds):
            mask.bounds = bounds  # so that only the first layer waits for the device
    return (bounds, bounds) if bounds.shape[0] > q.shape[0] + 1 else None


def _bounds(starts: Tensor, max_documents: int) -> Tensor:
    numbers = torch.nn.functional.pad(starts, (1, 0), value=True).flatten().cumsum(0)
    if can_read(numbers):
        count = int(numbers[-1])
    else:
        count = starts.shape[0] + max_documents
        message = "torch_hopper: the batch packs more documents than max_documents"
        torch._assert_async(numbers[-1] <= count, message)
    # A number that no document has is found at the end, which makes an empty sequence.
    wanted = torch.arange(1, count + 2, device=numbers.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)
