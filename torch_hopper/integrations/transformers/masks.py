"""The mask function for transformers: it describes a mask by kernel options wherever it can.

transformers composes a model's mask from index functions, and only the outermost one's name and a
few keywords tell what went in. Whatever is not recognised is evaluated into a bool bias.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

from ..._torch_internals import assert_async
from .hopper_mask import HopperMask, Sizes, can_read


def mask_of_ones(batch: int, length: int, device: torch.device) -> Tensor:
    """An `attention_mask` that `create_mask` recognises without reading it."""
    ones = torch.ones((), dtype=torch.bool, device=device).expand(batch, length)
    if not torch.compiler.is_compiling():
        vars(ones)["hopper_hides_nothing"] = True
    return ones


def is_mask_of_ones(attention_mask: Tensor) -> bool:
    """A graph knows a tensor's strides, but not its attributes."""
    if torch.compiler.is_compiling():
        return attention_mask.stride() == (0, 0)
    return "hopper_hides_nothing" in vars(attention_mask)


def create_mask(*, attention_mask: Any = None, **request: Any) -> HopperMask | None:
    if isinstance(attention_mask, HopperMask):
        return attention_mask
    sizes = Sizes(
        *(request["batch_size"], request["q_length"], request["kv_length"]),
        *(request.get("dtype", torch.float32), torch.device(request.get("device", "cpu"))),
    )
    # With `use_vmap`, the model has added index functions of its own.
    if not request.get("use_vmap"):
        name = request["mask_function"].__name__
        if name == "bidirectional_mask_function":
            padding = _padding(attention_mask, request.get("kv_offset", 0), sizes.keys)
            mask = HopperMask(sizes, bias=padding, yields_under=("flash",))
            # Eager attention gets None for a batch without padding, and models branch on that.
            may_skip = request.get("allow_is_bidirectional_skip")
            return None if may_skip and (padding is None or mask.has_only_ones()) else mask
        band = _as_band(name, attention_mask, **request)
        if band is None and sizes.queries == 1:
            band = _as_filled_slots(name, attention_mask, **request)
        if band is not None:
            mask = HopperMask(sizes, **band)
            if mask.starts is not None and can_read(mask.starts):
                mask.count_documents(mask.starts)  # which a compiled layer could not
            return mask
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    bias = sdpa_mask(attention_mask=attention_mask, **request)
    return HopperMask(sizes, bias=bias, chunk=_chunk_size(sizes, request))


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
    allow_is_bidirectional_skip: bool | None = None,
    config: Any = None,
    **others: Any,
) -> dict[str, Any] | None:
    """The fields of a `HopperMask`."""
    if isinstance(q_offset, Tensor) or _is_chunked(local_size, config):
        return None
    keys, causal = q_offset + q_length - kv_offset, allow_is_bidirectional_skip is None
    if not 0 < keys <= kv_length or (not causal and keys != kv_length):
        return None

    is_one_text = attention_mask is None and keys == q_length
    starts, sdpa_may_skip = None, False
    if allow_is_causal_skip or allow_is_bidirectional_skip:
        if name != ("causal_mask_function" if local_size is None else "and_mask"):
            return None
        sdpa_may_skip = keys == q_length and (local_size is None or kv_length < local_size)
    else:
        # Documents were added, or else the model wants a mask of a fixed shape.
        if name != "and_mask" or not is_one_text or q_length == 1:
            return None
        rows = torch.arange(batch_size, device=device).unsqueeze(1)
        tokens = torch.arange(1, q_length, device=device).unsqueeze(0)
        if causal and _any(mask_function(rows, 0, tokens - 1, tokens)):
            return None
        starts = ~mask_function(rows, 0, tokens, tokens - 1).expand(batch_size, -1)
    if local_size is None:
        window_size = -1, -1
    else:
        window_size = (local_size - 1, -1) if causal else (local_size, local_size)
    return {
        "causal": causal,
        "window_size": window_size,
        "keys": keys,
        "bias": _padding(attention_mask, kv_offset, keys),
        "may_be_packed": starts is not None or (causal and is_one_text),
        "starts": starts,
        "yields_under": ("flash", "sdpa") if sdpa_may_skip else ("flash",),
    }


def _is_chunked(local_size: int | None, config: Any) -> bool:
    return bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)


def _chunk_size(sizes: Sizes, request: dict[str, Any]) -> int:
    """Documents that only a layer learns of move the chunks, so the layer needs their size."""
    is_usual = not request.get("use_vmap") and request["mask_function"].__name__ == "and_mask"
    is_chunked = _is_chunked(request.get("local_size"), request.get("config"))
    return request["local_size"] if is_chunked and is_usual and sizes.queries == sizes.keys else 0


def _as_filled_slots(
    name: str,
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    kv_length: int,
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    config: Any = None,
    **others: Any,
) -> dict[str, Any] | None:
    """One step with a static cache, which is passed whole, unless there is padding."""
    is_within_window = local_size is not None and kv_length <= local_size
    is_causal = name == ("and_mask" if is_within_window else "causal_mask_function")
    if not is_causal or _is_chunked(local_size, config) or "allow_is_bidirectional_skip" in others:
        return None
    ones = torch.ones(batch_size, dtype=torch.int32, device=device)
    filled = (ones + (q_offset - kv_offset)).int()
    if attention_mask is not None:
        if not can_read(attention_mask):  # `generate` waits for the GPU at each step anyway
            return None
        whole: Any = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_empty = torch.arange(kv_length, device=device) >= filled[:, None]
        if not (whole[:, kv_offset : kv_offset + kv_length] | is_empty).all():
            return None
    return {"filled": filled}


def _any(sees_ahead: Tensor) -> bool:
    """Some models let an image's tokens see each other, beneath the function for documents."""
    if can_read(sees_ahead):
        return bool(sees_ahead.any())
    message = "torch_hopper: in a compiled graph, blocks of tokens that see each other need an"
    assert_async(~sees_ahead.any(), f"{message} attention_mask")
    return False


def _padding(attention_mask: Tensor | None, first: int, keys: int) -> Tensor | None:
    """Its values stay unread, as that would wait for the device. The kernels skip what it hides."""
    if attention_mask is None:
        return None
    if is_mask_of_ones(attention_mask) and attention_mask.shape[1] >= first + keys:
        return None
    whole: Any = prepare_padding_mask(attention_mask, keys, first)
    return whole[:, None, None, first : first + keys]
