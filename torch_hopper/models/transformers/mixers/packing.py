"""Keeps the documents of a packed batch apart in a model's mixers.

A batch names its documents by `cu_seq_lens_q`, `seq_idx` or `position_ids`. The positions never
reach a mixer, so the decoder adds the two keywords, and all its layers read the same documents.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch_internals import constant_result
from ....integrations.transformers.documents import bounds_within_limit
from ....integrations.transformers.masks import is_mask_of_ones
from ....runtime.checks import refuse
from .whole_mask import answering

CACHE_NAMES = "cache", "cache_params", "past_key_values"
PACKING_NAMES = "cu_seq_lens_q", "seq_idx"


def cu_seqlens_of(keywords: dict[str, Any], batch: int, length: int) -> Tensor | None:
    """Of the flattened batch. None if each row is one document."""
    bounds, numbers = keywords.get("cu_seqlens"), keywords.get("seq_idx")
    bounds = keywords.get("cu_seq_lens_q") if bounds is None else bounds
    if bounds is None and numbers is not None:
        bounds = bounds_within_limit(numbers.diff() != 0)
    if bounds is None or bounds.shape[0] <= batch + 1:
        return None
    if numbers is not None and numbers.shape[-1] != length:  # a cache has added tokens
        refuse_cache()
    return bounds.int()


def refuse_cache() -> None:
    refuse("a packed batch", "given beside a cache", "run with use_cache=False")


def _has_cache(model: Any, given: dict[str, Any]) -> bool:
    """Whether the call is given one, or makes one."""
    wanted = given.get("use_cache")
    wanted = getattr(model.config, "use_cache", False) if wanted is None else wanted
    is_checkpointed = getattr(model, "gradient_checkpointing", False) and model.training
    return bool(wanted and not is_checkpointed) or any(
        given.get(name) is not None for name in CACHE_NAMES
    )


def _starts(model: Any, given: dict[str, Any]) -> Tensor | None:
    """[batch or 1, length - 1]: whether the next token starts a document, as attention has it."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if not (mask is None or (isinstance(mask, Tensor) and is_mask_of_ones(mask))):
        return None
    if given.get("seq_idx") is not None:
        return given["seq_idx"].diff() != 0
    if positions is not None and positions.dim() == 3 and positions.shape[0] == 4:
        positions = positions[0]  # the text's, before those of RoPE's three axes
    if mask is not None or positions is None or positions.dim() != 2 or positions.shape[1] < 2:
        return None
    if not _has_cache(model, given):
        return positions.diff() != 1
    if any(given.get(x) is not None and given[x].has_previous_state() for x in CACHE_NAMES):
        return None
    return positions[:, 1:] == positions.amin(1, keepdim=True)


def _documents(model: Any, given: dict[str, Any]) -> dict[str, Tensor]:
    """The keywords that a packed batch lacks."""
    tokens, found = given.get("input_ids"), {}
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if tokens is None:
        return {}
    (batch, length), bounds = tokens.shape[:2], given.get("cu_seq_lens_q")
    if bounds is None and (starts := _starts(model, given)) is not None:
        bounds = bounds_within_limit(starts.expand(batch, -1))
        found = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    if bounds is None or bounds.shape[0] <= batch + 1:
        return {}
    if given.get("seq_idx") is None:
        places = torch.arange(batch * length, device=bounds.device, dtype=bounds.dtype)
        numbers = torch.searchsorted(bounds, places, right=True, out_int32=True) - 1
        found["seq_idx"] = numbers.view(batch, length)
    return found


_signature_of = lru_cache(maxsize=64)(inspect.signature)


@constant_result
def _argument_names(forward: Callable) -> tuple[str, ...]:
    return tuple(_signature_of(forward).parameters)[1:]


class HybridDecoder(nn.Module):
    keeps_signature = True

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        names = _argument_names(self._original.forward) if args else ()
        given = {**dict(zip(names, args, strict=False)), **keywords}
        keywords, mask = {**keywords, **_documents(self, given)}, keywords.get("attention_mask")
        if not torch.compiler.is_compiling() and type(mask) is Tensor and is_mask_of_ones(mask):
            keywords["attention_mask"] = answering(mask)
        return super().forward(*args, **keywords)
