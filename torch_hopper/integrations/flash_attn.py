"""The functions of flash-attn 2, with its arguments in its order."""

from typing import Any

import torch
from torch import Tensor

from ..functional.attention import fmha, fmha_kvcache, fmha_varlen
from ..ops.checks import check_tensor, refuse, refuse_shape
from ..specs.attention import PAGE_MULTIPLE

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
    """Attention over [batch, length, heads, head_dim] tensors."""
    _check_probabilities(return_attn_probs, dropout_p)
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
    """Attention within each of the sequences in [total, heads, head_dim] tensors."""
    _check_probabilities(return_attn_probs, dropout_p)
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


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` on [batch, length, 3, heads, head_dim]."""
    return flash_attn_func(*_unpack("qkv", qkv), *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func` with keys and values in [batch, length, 2, heads, head_dim]."""
    return flash_attn_func(q, *_unpack("kv", kv), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` on [total, 3, heads, head_dim]."""
    arguments: tuple = *_unpack("qkv", qkv), cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args
    return flash_attn_varlen_func(*arguments, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func` with keys and values in [total, 2, heads, head_dim]."""
    return flash_attn_varlen_func(q, *_unpack("kv", kv), *args, **options)


def _unpack(name: str, packed: Tensor) -> tuple[Any, ...]:
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        refuse_shape(name, packed, f"[..., {len(name)}, heads, head_dim]")
    return packed.unbind(-3)


def _check_probabilities(return_attn_probs: bool, dropout_p: float) -> None:
    """Without dropout, flash-attn too returns only the log-sum-exp and an empty tensor."""
    if return_attn_probs and dropout_p > 0:
        refuse("return_attn_probs", True, "False when dropout_p > 0: no kernel stores the mask")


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
    """Writes `k` and `v` into the caches at `cache_seqlens`, then attends to the caches."""
    for name, tensor in (("cache_leftpad", cache_leftpad), ("alibi_slopes", alibi_slopes)):
        if tensor is not None:
            refuse(name, "given", "None: fmha_kvcache has no such option")
    _check_needed("k", k, v=v, cache_seqlens=cache_seqlens)
    _check_needed("v", v, k=k)
    _check_needed("rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    _check_needed("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    if cache_batch_idx is not None:
        if block_table is not None:
            refuse("cache_batch_idx", "given", "None beside a block_table")
        block_table = cache_batch_idx.unsqueeze(1)  # each row of the cache is one page
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)

    if k is not None and v is not None:
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            shape = q.shape[0], k.shape[1], *cache.shape[2:]
            check_tensor(name, new, q.device, (cache.dtype,), shape)
        positions = _positions(cache_seqlens, k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            rotation = rotary_cos, rotary_sin, rotary_interleaved
            # Without a mask, flash-attn puts every query at the first new position.
            is_masked = causal or tuple(window_size) != (-1, -1)
            q = _rotate(q, _positions(cache_seqlens, q.shape[1] if is_masked else 1), *rotation)
            k = _rotate(k, positions, *rotation)
        slots = _slots(positions, block_table, k_cache.shape[1])
        k_cache[slots], v_cache[slots] = k.detach(), v.detach()
        cache_seqlens = cache_seqlens + k.shape[1]

    if cache_batch_idx is not None and k_cache.shape[1] % PAGE_MULTIPLE:
        k_cache, v_cache, block_table = k_cache[cache_batch_idx], v_cache[cache_batch_idx], None
    return fmha_kvcache(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        block_table=block_table,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
        return_lse=return_softmax_lse,
    )


def _check_needed(name: str, value: object, **needed: object) -> None:
    for other, given in needed.items():
        if value is not None and given is None:
            refuse(other, None, f"given beside {name}")


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts.unsqueeze(1) + torch.arange(count, device=starts.device)


def _slots(positions: Tensor, block_table: Tensor | None, page_size: int) -> tuple[Tensor, Tensor]:
    """The indices of [batch, count] positions in the first two dimensions of a cache."""
    if block_table is None:
        return torch.arange(len(positions), device=positions.device).unsqueeze(1), positions
    return block_table.gather(1, positions // page_size).long(), positions % page_size


def _rotate(rows: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * half > rows.shape[-1]:
        refuse_shape("rotary_cos", cos, f"rotary_sin's: [length, at most {rows.shape[-1] // 2}]")
    cos, sin = (table[positions].unsqueeze(2).float() for table in (cos, sin))
    pair_shape, pair_dim = ((half, 2), -1) if interleaved else ((2, half), -2)
    x, y = rows[..., : 2 * half].unflatten(-1, pair_shape).unbind(pair_dim)
    rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], pair_dim).flatten(-2)
    return torch.cat([rotated.to(rows.dtype), rows[..., 2 * half :]], -1)
