"""Other libraries' options for packed sequences, in terms of our ops. None waits for the GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import check_tensor, refuse
from ...specs.attention.kernels import AttentionForward
from ...specs.attention.rules import bucket
from .kv_cache import positions_from


def batch_invariant(q: Tensor, k: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Options with the same meaning, under which a sequence's bits do not depend on the batch.

    The forward never splits a row's keys, but it looks at the totals twice. It drops a window that
    is longer than all of them, which changes the order of the keys. And for narrow heads it chooses
    between two tilings, unless the kernel has ALiBi.
    """
    farthest = max(q.shape[-3], k.shape[-3], 1) - 1
    options = options | {"window_size": [min(side, farthest) for side in options["window_size"]]}
    if AttentionForward("bfloat16", *bucket(q.shape[-1], 1)).can_be_tall:
        options["alibi_slopes"] = q.new_zeros(q.shape[-2], dtype=torch.float32)
    return options


def _used_stops(name: str, ends: Tensor, used: Tensor | None) -> Tensor:
    if used is None:
        return ends[1:]
    check_tensor(name, used, ends.device, (torch.int32,), ends[1:].shape)
    return ends[:-1] + used.clamp(min=0).minimum(ends.diff())


def _interleaved(ends: Tensor, *others: Tensor) -> Tensor:
    return torch.cat([torch.stack([ends[:-1], *others], 1).flatten(), ends[-1:]])


def used_keys_only(query_ends: Tensor, key_ends: Any, used: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds that give each sequence's unused keys to a further sequence, which has no queries."""
    keys = _interleaved(key_ends, _used_stops("seqused_k", key_ends, used))
    return query_ends.repeat_interleave(2)[1:], keys


def used_rows_only(
    query_ends: Tensor, key_ends: Tensor, queries: Tensor | None, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Bounds of three sequences for each: its used rows, its unused queries, its unused keys."""
    key_stops = _used_stops("seqused_k", key_ends, keys)
    return (
        _interleaved(query_ends, _used_stops("seqused_q", query_ends, queries), query_ends[1:]),
        _interleaved(key_ends, key_stops, key_stops),
    )


def places_of(ends: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The sequence of each of the packed rows, and its position there."""
    rows = torch.arange(total, dtype=ends.dtype, device=ends.device)
    sequences = torch.searchsorted(ends[1:-1].contiguous(), rows, right=True)
    return sequences, rows - ends[sequences]


def padded(rows: Tensor, ends: Tensor, longest: int) -> Tensor:
    """Packed rows as a dense batch. What follows a sequence's own rows means nothing."""
    check_tensor("cu_seqlens", ends, rows.device, (torch.int32,), (ends.numel(),))
    indices = positions_from(ends[:-1], min(longest, len(rows)))
    return rows[indices.clamp(0, max(len(rows) - 1, 0))]


def unpadded(out: Tensor, lse: Tensor, ends: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The inverse of `padded`, for the results of attention."""
    if out.numel() == 0:
        return out.new_zeros(total, *out.shape[2:]), lse.new_full((out.shape[2], total), -math.inf)
    return _gathered(out, lse, *places_of(ends, total))


def _gathered(
    out: Tensor, lse: Tensor, sequences: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    columns = positions.clamp(0, out.shape[1] - 1)
    return out[sequences, columns], lse.transpose(0, 1)[:, sequences, columns].contiguous()


def packed_pages(pages: Tensor, table: Tensor, ends: Tensor, longest: int) -> Tensor:
    """A copy of each sequence's rows, where `ends` says."""
    size = pages.shape[1]
    longest = min(longest, size * table.shape[1]) if len(pages) else 0
    sequences, positions = places_of(ends, len(table) * longest)
    positions = positions.clamp(0, max(longest - 1, 0))
    return pages[table[sequences, positions // size].clamp(0, len(pages) - 1), positions % size]


def paged_attention(
    q: Tensor,
    query_ends: Tensor,
    longest_query: int,
    k: Tensor,
    v: Tensor,
    used: Tensor | None,
    block_table: Tensor,
    num_splits: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """`fmha_kvcache` on packed queries, which are padded on the left to a dense batch."""
    if used is None:
        refuse("seqused_k", None, "given beside block_table")
    if num_splits == 1 and longest_query > 1:
        refuse("num_splits", 1, "None for several queries on pages: they are not batch-invariant")
    total, heads, _ = q.shape
    if total == 0:
        return q.new_empty(0, heads, v.shape[-1]), q.new_empty(heads, 0, dtype=torch.float32)
    starts = query_ends[1:] - longest_query
    rows = q[positions_from(starts, longest_query).clamp(0, total - 1)]
    out, lse = torch.ops.hopper.fmha_kvcache(
        rows, k, v, used, None, block_table, num_splits=num_splits, **options
    )
    sequences, positions = places_of(query_ends, total)
    return _gathered(out, lse, sequences, positions + (query_ends[:-1] - starts)[sequences])
