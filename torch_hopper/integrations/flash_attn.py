"""The functions of flash-attn 2, with its arguments in its order."""

from typing import Any

import torch
from torch import Tensor

from ..functional.attention import fmha, fmha_kvcache, fmha_varlen
from ..ops.checks import check_tensor, refuse, refuse_shape
from ..specs.attention import PAGE_MULTIPLE
from ._flash_attn_checks import (
    check_flags,
    check_needed,
    check_numbers,
    check_room,
    check_scores,
    check_training,
    page_table,
)
from ._kv_cache import append, positions_from, rolled, rotated

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a dense batch.

    Args:
        q: [batch, queries, heads, head_dim].
        k, v: [batch, keys, kv_heads, head_dim], where `kv_heads` divides `heads`.
        dropout_p: the share of weights that is dropped.
        softmax_scale: multiplies the scores; `head_dim ** -0.5` by default.
        causal: the last query sees all keys, and each earlier query one fewer.
        window_size: how many keys a query sees to its left and right; -1 is no limit.
        softcap: if not 0, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: fp32, [heads] or [batch, heads].
        deterministic: makes the gradients repeat bitwise.
        return_attn_probs: also returns the [batch, heads, queries] log-sum-exp and an empty tensor.
            It is refused with dropout.

    Returns:
        [batch, queries, heads, head_dim].

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = flash_attn_func(q, k, v, causal=True)
    """
    check_scores(softmax_scale, causal, window_size, softcap)
    check_training(dropout_p, deterministic, return_attn_probs)
    out, lse = fmha(
        q,
        k,
        v,
        alibi_slopes=alibi_slopes,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=True,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within each of several packed sequences. The options are `flash_attn_func`'s.

    Args:
        q: [total queries, heads, head_dim].
        k, v: [total keys, kv_heads, head_dim].
        cu_seqlens_q, cu_seqlens_k: int32, [sequences + 1]: the bounds of the sequences.
        max_seqlen_q, max_seqlen_k: any upper bounds of their lengths.
        block_table: must be None; `flash_attn_with_kvcache` reads a paged cache.

    Returns:
        [total queries, heads, head_dim]. The log-sum-exp is [heads, total queries].

    Example:
        >>> q, k, v = torch.randn(3, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> ends = torch.tensor([0, 120, 300], device="cuda", dtype=torch.int32)
        >>> out = flash_attn_varlen_func(q, k, v, ends, ends, 180, 180, causal=True)
    """
    check_numbers(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    check_scores(softmax_scale, causal, window_size, softcap)
    check_training(dropout_p, deterministic, return_attn_probs)
    if block_table is not None:
        refuse("block_table", "given", "None; flash_attn_with_kvcache reads a paged cache")
    out, lse = fmha_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        alibi_slopes=alibi_slopes,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=True,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v in one [batch, length, 3, heads, head_dim] tensor.

    Example:
        >>> out = flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), causal=True)
    """
    q, k, v = _unpack("qkv", qkv)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in one [batch, keys, 2, kv_heads, head_dim] tensor.

    Example:
        >>> out = flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True)
    """
    k, v = _unpack("kv", kv)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v in one [total, 3, heads, head_dim] tensor.

    `cu_seqlens` and `max_seqlen` serve both queries and keys.

    Example:
        >>> out = flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 1), ends, 180)
    """
    q, k, v = _unpack("qkv", qkv)
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *sequences, *scores, deterministic, return_attn_probs, block_table
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one [total keys, 2, kv_heads, head_dim] tensor.

    Example:
        >>> out = flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), ends, ends, 180, 180)
    """
    k, v = _unpack("kv", kv)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *sequences, *scores, deterministic, return_attn_probs, block_table
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, then attends to the caches. It has no gradient.

    A new row that has no slot is dropped, and the output of its query means nothing. If
    `cache_seqlens` is an int, that is an error instead.

    Args:
        q: [batch, queries, heads, head_dim].
        k_cache, v_cache: [batch, slots, kv_heads, head_dim], or with a `block_table`
            [pages, page size, kv_heads, head_dim], where the page size is a multiple of 16.
        k, v: [batch, new rows, kv_heads, head_dim].
        rotary_cos, rotary_sin: [positions, rotated width / 2]. They rotate `q` and `k`.
        cache_seqlens: an int, or int32 [batch]: the slots in use before the call; all by default.
        cache_batch_idx: int32, [batch]: the row of the caches that each sequence uses.
        cache_leftpad, alibi_slopes: must be None.
        block_table: int32, [batch, pages of a sequence].
        softmax_scale, causal, window_size, softcap: as for `flash_attn_func`.
        rotary_interleaved: rotates neighbours together, and not the two halves.
        num_splits: into how many parts the keys are divided among the SMs; 0 chooses.
        return_softmax_lse: also returns the [batch, heads, queries] log-sum-exp.

    Returns:
        [batch, queries, heads, head_dim].

    Example:
        >>> q, k, v = torch.randn(3, 2, 1, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> k_cache, v_cache = q.new_zeros(2, 2, 256, 4, 64)
        >>> out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0)
    """
    check_scores(softmax_scale, causal, window_size, softcap)
    check_numbers(cache_seqlens=cache_seqlens, num_splits=num_splits)
    check_flags(rotary_interleaved=rotary_interleaved, return_softmax_lse=return_softmax_lse)
    for name, tensor in (("cache_leftpad", cache_leftpad), ("alibi_slopes", alibi_slopes)):
        if tensor is not None:
            refuse(name, "given", "None: fmha_kvcache has no such option")
    check_needed("k", k, v=v, cache_seqlens=cache_seqlens)
    check_needed("v", v, k=k)
    check_needed("rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    check_needed("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    table = page_table(q, k_cache, v_cache, cache_batch_idx, block_table)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    known = None if isinstance(cache_seqlens, Tensor) else cache_seqlens
    if isinstance(cache_seqlens, Tensor):
        check_tensor("cache_seqlens", cache_seqlens, q.device, (torch.int32,), q.shape[:1])
        lengths = cache_seqlens
    else:
        lengths = q.new_full(q.shape[:1], capacity if known is None else known, dtype=torch.int32)

    overflow = None
    if k is not None and v is not None:
        count, is_masked = k.shape[1], causal or tuple(window_size) != (-1, -1)
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            check_tensor(name, new, q.device, (cache.dtype,), (len(q), count, *cache.shape[2:]))
        check_room(known, count, capacity, "slots of a sequence")
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, flash-attn puts every query at the first new position.
            query_count = q.shape[1] if is_masked else 1
            check_room(known, max(count, query_count), len(rotary_cos), "rows of rotary_cos")
            rotation = rotary_cos, rotary_sin, rotary_interleaved
            q = rotated(q, positions_from(lengths, query_count), *rotation)
            k = rotated(k, positions_from(lengths, count), *rotation)
        append((k_cache, v_cache), (k, v), lengths, table)
        lengths = lengths + count
        if known is None and is_masked and q.shape[1] > 1:
            # The mask ends with the cache, so the queries that fit must be the last ones.
            overflow = (lengths - capacity).clamp(min=0)
            q = rolled(q, overflow, 1)

    if cache_batch_idx is not None and k_cache.shape[1] % PAGE_MULTIPLE:
        rows = cache_batch_idx.clamp(0, len(k_cache) - 1)
        k_cache, v_cache, table = k_cache[rows], v_cache[rows], None
    out, lse = fmha_kvcache(
        q,
        k_cache,
        v_cache,
        lengths,
        block_table=table,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
        return_lse=True,
    )
    if overflow is not None:
        out, lse = rolled(out, -overflow, 1), rolled(lse, -overflow, 2)
    return (out, lse) if return_softmax_lse else out


def _unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        refuse_shape(name, packed, f"[..., {len(name)}, heads, head_dim]")
    return packed.unbind(-3)
