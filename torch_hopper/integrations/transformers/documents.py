"""Finds the documents that `position_ids` pack into a batch."""

from typing import NamedTuple

from torch import Tensor

from ..._torch_internals import assert_async
from .hopper_mask import HopperMask, bounds_of, same_document
from .masks import can_read


class Documents(NamedTuple):
    """What keeps them apart. Neither is needed where each row is one document."""

    bounds: Tensor | None = None
    """`cu_seqlens` of the flattened batch."""
    bias: Tensor | None = None


def find_documents(
    mask: HopperMask, q: Tensor, positions: Tensor | None, max_documents: int, has_bias: bool
) -> Documents:
    """`fmha_varlen` takes no bias, so a layer that has one gets its documents as another."""
    if not mask.may_be_packed:
        return Documents()
    if mask.bounds is not None and not has_bias:
        return Documents(mask.bounds if _is_packed(mask.bounds, q) else None)
    starts = _restarts(positions, q) if mask.starts is None else mask.starts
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
    if not _is_packed(bounds, q):
        return Documents()
    return Documents(bias=same_document(starts)) if has_bias else Documents(bounds)


def _is_packed(bounds: Tensor, q: Tensor) -> bool:
    return bounds.shape[0] > q.shape[0] + 1


def _restarts(positions: Tensor | None, q: Tensor) -> Tensor | None:
    """Some models keep their positions from the mask function, and all do beside a cache.

    Eager attention then sees one text, so a gap or a repeat does not part it. A repeat of the
    lowest position does, since that follows a document of one token.
    """
    if positions is None or positions.shape[1:] != q.shape[1:2] or q.shape[1] == 1:
        return None
    is_lowest = positions[:, 1:] == positions.amin(1, keepdim=True)
    return ((positions.diff() < 0) | is_lowest).expand(q.shape[0], -1)
