"""Finds the documents that `position_ids` pack into a batch."""

from typing import NamedTuple

from torch import Tensor

from ..._torch_internals import assert_async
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
        # Room for every token would be right, but the backward keeps a tile for each document.
        message = "torch_hopper: the batch packs more documents than max_documents"
        assert_async(starts.sum() <= max_documents, message)
        bounds = bounds_of(starts, max_documents)
    if not _is_packed(bounds, sizes):
        return Documents()
    return Documents(bias=same_document(starts)) if has_bias else Documents(bounds)


def _is_packed(bounds: Tensor, sizes: Sizes) -> bool:
    return bounds.shape[0] > sizes.batch + 1


def _restarts(positions: Tensor | None, sizes: Sizes) -> Tensor | None:
    """Some models keep their positions from the mask function, and all do beside a cache.

    As in transformers' flash attention, a document then starts at each of a row's lowest positions.
    """
    if positions is None or positions.shape[1:] != (sizes.queries,) or sizes.queries == 1:
        return None
    return (positions[:, 1:] == positions.amin(1, keepdim=True)).expand(sizes.batch, -1)
