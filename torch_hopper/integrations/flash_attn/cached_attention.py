"""What the `flash_attn_with_kvcache` of flash-attn 2 and of FlashAttention-3 share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional.attention import fmha_kvcache
from ...runtime.checks import check_tensor
from ...specs.attention.kernels import PAGE_MULTIPLE
from .checks import check_needed, check_room, page_table
from .kv_cache import append, as_bytes, positions_from, rolled, rotated
from .varlen import padded, places_of, unpadded


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    rows: Tensor | None
    leftpad: Tensor | None
    table: Tensor | None


class NewRows(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    ends: Tensor | None = None
    """Where they are packed."""


class Rotation(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None
    """The positions of the first new rows, where those are not their slots."""


def cached_attention(
    q: Tensor,
    cache: Cache,
    new: NewRows,
    rotation: Rotation,
    packing: tuple[Tensor, int] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`packing` is the bounds of packed queries, and the most that a sequence has."""
    check_needed("k", new.k, v=new.v, cache_seqlens=cache.lengths)
    check_needed("v", new.v, k=new.k)
    check_needed("rotary_cos", rotation.cos, rotary_sin=rotation.sin, k=new.k)
    check_needed("rotary_sin", rotation.sin, rotary_cos=rotation.cos)
    total = len(q)
    q = padded(q, *packing) if packing else q
    table = page_table(q, cache.k, cache.v, cache.rows, cache.table)
    capacity = cache.k.shape[1] * (1 if table is None else table.shape[1])
    known = None if isinstance(cache.lengths, Tensor) else cache.lengths
    if isinstance(lengths := cache.lengths, Tensor):
        check_tensor("cache_seqlens", lengths, q.device, (torch.int32,), q.shape[:1])
    else:
        lengths = q.new_full(q.shape[:1], capacity if known is None else known, dtype=torch.int32)
    if cache.leftpad is not None:
        check_tensor("cache_leftpad", cache.leftpad, q.device, (torch.int32,), q.shape[:1])

    # Positions count back from the last key, so each sequence's queries must be the last ones.
    shifts = q.shape[1] - packing[0].diff() if packing else None
    if new.k is not None and new.v is not None:
        count = new.k.shape[1] if new.ends is None else 0
        outer = (len(q), count) if new.ends is None else (len(new.k),)
        for name, rows, target in (("k", new.k, cache.k), ("v", new.v, cache.v)):
            check_tensor(name, rows, q.device, (target.dtype,), (*outer, *target.shape[2:]))
        check_room(known, count, capacity, "slots of a sequence")
        is_masked = options["causal"] or tuple(options["window_size"]) != (-1, -1)
        cos, sin, interleaved, starts = rotation
        if cos is not None and sin is not None:
            # Without a mask, flash-attn puts every query at the first new position.
            query_count = q.shape[1] if is_masked else 1
            if starts is None:
                check_room(known, max(count, query_count), len(cos), "rows of rotary_cos")
                starts, rotation = lengths, rotation._replace(starts=lengths)
            check_tensor("rotary_seqlens", starts, q.device, (torch.int32,), q.shape[:1])
            q = rotated(q, positions_from(starts, query_count), cos, sin, interleaved)
        lengths = lengths + _append(cache, table, lengths, new, rotation)
        if (known is None or new.ends is not None) and is_masked and q.shape[1] > 1:
            overflow = (lengths - capacity).clamp(min=0)  # these queries have no slot
            shifts = overflow if shifts is None else shifts + overflow

    k, v, table = _readable(cache, table)
    out, lse = fmha_kvcache(
        q if shifts is None else rolled(q, shifts, 1),
        *(k, v, lengths, None, table),
        cache_leftpad=cache.leftpad,
        return_lse=True,
        **options,
    )
    if shifts is not None:
        out, lse = rolled(out, -shifts, 1), rolled(lse, -shifts, 2)
    return unpadded(out, lse, packing[0], total) if packing else (out, lse)


def _append(
    cache: Cache, table: Tensor | None, slots: Tensor, new: NewRows, rotation: Rotation
) -> int | Tensor:
    """Returns how many rows each sequence gains. A packed row is written as a sequence of one."""
    k, v, ends = new
    assert k is not None and v is not None
    starts, counts = rotation.starts, k.shape[1]
    if ends is not None:
        check_tensor("cu_seqlens_k_new", ends, k.device, (torch.int32,), (len(slots) + 1,))
        sequences, offsets = places_of(ends, len(k))
        exists = (offsets >= 0) & (offsets < ends.diff()[sequences]) & (slots[sequences] >= 0)
        slots = (slots[sequences] + offsets).where(exists, -1)
        starts = None if starts is None else starts[sequences] + offsets
        table = sequences.unsqueeze(1) if table is None else table[sequences]
        k, v = k.unsqueeze(1), v.unsqueeze(1)
    if rotation.cos is not None and rotation.sin is not None and starts is not None:
        positions = positions_from(starts, k.shape[1])
        k = rotated(k, positions, rotation.cos, rotation.sin, rotation.interleaved)
    append((as_bytes(cache.k), as_bytes(cache.v)), (as_bytes(k), as_bytes(v)), slots, table)
    return counts if ends is None else ends.diff()


def _readable(cache: Cache, table: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The kernel reads 16 keys at a time. Pages that such pieces would cross are copied."""
    if table is None or not len(cache.k):
        return cache.k, cache.v, table
    if cache.k.shape[1] % PAGE_MULTIPLE == 0 and (cache.leftpad is None or table.shape[1] == 1):
        return cache.k, cache.v, table
    pages = table.clamp(0, len(cache.k) - 1)
    k, v = (as_bytes(x)[pages].flatten(1, 2).view(x.dtype) for x in (cache.k, cache.v))
    return k, v, None
