"""The inference options of PyTorch's `varlen_attn`, in terms of our ops. None waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from ..ops.checks import check_tensor, refuse
from ..specs.attention import AttentionForward
from ..specs.attention_rules import bucket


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


def used_keys_only(query_ends: Tensor, key_ends: Any, used: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds that give each sequence's unused keys to a further sequence, which has no queries."""
    starts = key_ends[:-1]
    check_tensor("seqused_k", used, starts.device, (torch.int32,), starts.shape)
    stops = starts + used.clamp(min=0).minimum(key_ends.diff())
    keys = torch.cat([torch.stack([starts, stops], 1).flatten(), key_ends[-1:]])
    return query_ends.repeat_interleave(2)[1:], keys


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
    stops = query_ends[1:].contiguous()
    rows = stops.unsqueeze(1) + torch.arange(-longest_query, 0, device=q.device)
    out, lse = torch.ops.hopper.fmha_kvcache(
        q[rows.clamp(0, total - 1)], k, v, used, None, block_table, num_splits=num_splits, **options
    )
    tokens = torch.arange(total, dtype=stops.dtype, device=q.device)
    sequences = torch.searchsorted(stops, tokens, right=True).clamp(max=len(stops) - 1)
    columns = (tokens - stops[sequences] + longest_query).clamp(0, longest_query - 1)
    return out[sequences, columns], lse.transpose(0, 1)[:, sequences, columns].contiguous()
