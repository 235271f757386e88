"""Checks of flash-attn's arguments. A call in FlashAttention-3's order shows by their types."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import refuse, refuse_shape

_ORDER = "arguments are in flash-attn 2's order, not FlashAttention-3's, so pass them by keyword"


def page_table(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    """Checks all that a write into the caches relies on."""
    if k_cache.dim() != 4 or (rows is None and block_table is None and len(k_cache) != len(q)):
        refuse_shape("k_cache", k_cache, f"[{len(q)} or pages, slots, heads, head_dim]")
    if v_cache.shape[:-1] != k_cache.shape[:-1]:
        refuse_shape("v_cache", v_cache, "like k_cache's in all but the head dimension")
    if rows is not None:
        if block_table is not None:
            refuse("cache_batch_idx", "given", "None beside a block_table")
        if rows.shape != q.shape[:1] or (len(rows) and not len(k_cache)):
            refuse_shape("cache_batch_idx", rows, f"[{len(q)}], and name rows of k_cache")
        return rows.unsqueeze(1)  # each row of the cache is one page
    if block_table is not None and (block_table.dim() != 2 or len(block_table) != len(q)):
        refuse_shape("block_table", block_table, f"[{len(q)}, pages of a sequence]")
    return block_table


def check_room(start: int | None, count: int, room: int, unit: str) -> None:
    if start is not None and not 0 <= start <= room - count:
        refuse("cache_seqlens", start, f"at least 0, and leave {count} of the {room} {unit}")


def check_needed(name: str, value: object, **needed: object) -> None:
    for other, given in needed.items():
        if value is not None and given is None:
            refuse(other, None, f"given beside {name}")


def check_scores(softmax_scale: object, causal: object, window_size: Any, softcap: object) -> None:
    check_numbers(softmax_scale=softmax_scale, softcap=softcap)
    check_flags(causal=causal)
    sides = window_size if isinstance(window_size, tuple | list) else [window_size]
    if any(isinstance(side, bool | float) for side in sides):
        refuse("window_size", window_size, f"two integers: {_ORDER}")


def check_training(dropout_p: Any, deterministic: object, return_attn_probs: object) -> None:
    # FlashAttention-3 has `softmax_scale` or `seqused_q` in this place.
    if dropout_p is None or getattr(dropout_p, "dtype", None) == torch.int32:
        refuse("dropout_p", dropout_p, f"a number: {_ORDER}")
    check_numbers(dropout_p=dropout_p)
    check_flags(deterministic=deterministic, return_attn_probs=return_attn_probs)


def check_numbers(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool):
            refuse(name, value, f"a number: {_ORDER}")


def check_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, float | tuple | list) and value not in (0, 1):
            refuse(name, value, f"True or False: {_ORDER}")
