"""The mask function for transformers: it describes a mask by kernel options wherever it can.

transformers composes a model's mask from index functions, and only the outermost one's name and a
few keywords tell what went in. Whatever is not recognised is evaluated into a bool tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask


@dataclass
class HopperMask:
    """A band round the diagonal, aligned to the bottom right. One serves a whole forward."""

    causal: bool
    window_size: tuple[int, int]
    keys: int
    """A static cache passes its whole buffer, of which this many slots are filled."""
    padding: Tensor | None = None
    """[batch, 1, 1, keys], True where visible."""
    may_be_packed: bool = False
    starts: Tensor | None = None
    """[batch, length - 1], True where the next token starts a document."""
    bounds: Tensor | None = None
    """The documents as `cu_seqlens`, once a layer has needed them."""

    ndim = 4
    """`generate` hands a finished mask to the model, which leaves one of this rank as it is."""


def create_mask(*, attention_mask: Any = None, **request: Any) -> HopperMask | Tensor | None:
    if isinstance(attention_mask, HopperMask):
        return attention_mask
    # With `use_vmap`, the model has added index functions of its own.
    if not request.get("use_vmap"):
        name = request["mask_function"].__name__
        if name == "bidirectional_mask_function" and request.get("allow_is_bidirectional_skip"):
            keys = request["kv_length"]
            padding = _padding(attention_mask, request.get("kv_offset", 0), keys)
            # Not a tensor, which a model with attention code of its own would add to its scores.
            return None if padding is None else HopperMask(False, (-1, -1), keys, padding)
        if band := _as_band(name, attention_mask, **request):
            return band
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(attention_mask=attention_mask, **request)


def _as_band(
    name: str,
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    config: Any = None,
    **others: Any,
) -> HopperMask | None:
    is_chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    if isinstance(q_offset, Tensor) or is_chunked:
        return None
    keys = q_offset + q_length - kv_offset
    if not 0 < keys <= kv_length:
        return None
    if "allow_is_bidirectional_skip" in others:
        if name != "and_mask" or local_size is None or keys != kv_length:
            return None
        padding = _padding(attention_mask, kv_offset, keys)
        return HopperMask(False, (local_size, local_size), keys, padding)

    may_be_packed = attention_mask is None and keys == q_length
    starts = None
    if not allow_is_causal_skip:
        # Either documents were added, or the model wants a tensor to work on.
        if name != "and_mask" or not may_be_packed or q_length == 1:
            return None
        rows = torch.arange(batch_size, device=device).unsqueeze(1)
        tokens = torch.arange(1, q_length, device=device).unsqueeze(0)
        starts = ~mask_function(rows, 0, tokens, tokens - 1).expand(batch_size, -1)
    elif name != ("causal_mask_function" if local_size is None else "and_mask"):
        return None
    window_size = -1 if local_size is None else local_size - 1, -1
    padding = _padding(attention_mask, kv_offset, keys)
    return HopperMask(True, window_size, keys, padding, may_be_packed, starts)


def _padding(attention_mask: Tensor | None, first: int, keys: int) -> Tensor | None:
    if attention_mask is None:
        return None
    whole: Any = prepare_padding_mask(attention_mask, keys, first)
    visible = whole[:, None, None, first : first + keys]
    return None if can_read(visible) and visible.all() else visible


def can_read(tensor: Tensor) -> bool:
    """Whether the host may look at its values now."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
