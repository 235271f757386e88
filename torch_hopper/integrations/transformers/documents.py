"""Finds the documents that are packed into a batch, and keeps them apart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import assert_async
from ...runtime.checks import refuse
from .hopper_mask import HopperMask, Sizes, bounds_of, can_read, same_document

max_documents = 256
"""As given to `register`."""


class Documents(NamedTuple):
    """What keeps them apart. Neither is needed where each row is one document."""

    bounds: Tensor | None = None
    """`cu_seqlens` of the flattened batch."""
    bias: Tensor | None = None


def find_documents(
    mask: HopperMask, sizes: Sizes, positions: Tensor | None, has_bias: bool
) -> Documents:
    """`fmha_varlen` takes no bias, so a layer that has one gets its documents as another."""
    if mask.bounds is not None and not has_bias:
        return Documents(mask.bounds if _is_packed(mask.bounds, sizes) else None)
    starts = _restarts(positions, sizes) if mask.starts is None else mask.starts
    if starts is None:
        return Documents()
    if can_read(starts):
        bounds = mask.count_documents(starts)
    elif has_bias or not mask.causal:
        return Documents(bias=same_document(starts))
    else:
        bounds = bounds_within_limit(starts)
    if not _is_packed(bounds, sizes):
        return Documents()
    return Documents(bias=same_document(starts)) if has_bias else Documents(bounds)


def bias_of_bounds(mask: HopperMask, sizes: Sizes, of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """[batch, 1, queries, keys], for a layer whose own bias keeps it from `fmha_varlen`."""
    if mask.causal and sizes.queries != mask.keys:
        refuse("a packed batch", "given beside a filled cache", "without one, in this model")

    def numbers(bounds: Tensor, length: int) -> Tensor:
        tokens = torch.arange(sizes.batch * length, device=sizes.device).view(sizes.batch, 1, -1)
        return torch.searchsorted(bounds.to(tokens), tokens, right=True)

    return numbers(of_queries, sizes.queries)[..., None] == numbers(of_keys, mask.keys)[:, :, None]


def in_chunks(mask: Any, apart: Tensor) -> Tensor:
    """A chunked mask anew, with each document's chunks counted from its own first token."""
    offsets = torch.arange(mask.keys, device=apart.device) - apart.byte().argmax(3)
    chunks, is_token = offsets // mask.chunk, mask.bias.diagonal(0, 2, 3)
    return apart.tril() & (chunks[..., None] == chunks[:, :, None]) & is_token[:, :, None]


def _is_packed(bounds: Tensor, sizes: Sizes) -> bool:
    return bounds.shape[0] > sizes.batch + 1


def bounds_within_limit(starts: Tensor) -> Tensor:
    """`cu_seqlens` of the flattened batch. A graph cannot count, and leaves room for more."""
    if can_read(starts):
        return bounds_of(starts, int(starts.sum()))
    # Room for every token would be right, but the backward keeps a tile for each document.
    message = "torch_hopper: the batch packs more documents than max_documents"
    assert_async(starts.sum() <= max_documents, message)
    return bounds_of(starts, max_documents)


def _restarts(positions: Tensor | None, sizes: Sizes) -> Tensor | None:
    """Some models keep their positions from the mask function, and all do beside a cache.

    As in transformers' flash attention, a document then starts at each of a row's lowest positions.
    """
    if positions is None or positions.shape[1:] != (sizes.queries,) or sizes.queries == 1:
        return None
    return (positions[:, 1:] == positions.amin(1, keepdim=True)).expand(sizes.batch, -1)
