"""The functions of flash-attn 2, with its arguments in its order."""

from typing import Any

import torch
from torch import Tensor

from ...functional.attention import fmha, fmha_varlen, new_seed
from ...reference.attention import Options
from ...runtime.checks import check_tensor, refuse_shape
from ...specs.attention.kernels import MAX_HEAD_DIM, PAGE_MULTIPLE
from .cached_attention import Cache, NewRows, Rotation, cached_attention
from .checks import check_flags, check_numbers, check_scores, check_training, page_table
from .probabilities import signed_probabilities
from .varlen import packed_pages, padded, paged_attention

_FEW_QUERIES = 64
"""Up to so many a sequence, copying its pages would take longer than attending to them."""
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
        return_attn_probs: also returns the [batch, heads, queries] log-sum-exp, and a tensor for
            tests. With dropout that has each score's weight, negated where it is dropped.

    Returns:
        [batch, queries, heads, head_dim].

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = flash_attn_func(q, k, v, causal=True)
    """
    check_scores(softmax_scale, causal, window_size, softcap)
    check_training(dropout_p, deterministic, return_attn_probs)
    seed = new_seed(q, dropout_p)
    out, lse = fmha(
        q,
        k,
        v,
        alibi_slopes=alibi_slopes,
        dropout_seed=seed,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=True,
    )
    if not (return_attn_probs and seed is not None):
        return (out, lse, out.new_empty(0)) if return_attn_probs else out
    options = _options(softmax_scale, causal, window_size, softcap, dropout_p)
    return out, lse, signed_probabilities(q, k, None, alibi_slopes, seed, options)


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
        block_table: int32, [sequences, pages of a sequence]. With it, `k` and `v` are
            [pages, page size, kv_heads, head_dim].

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
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "causal": causal, "softcap": softcap}
    options |= {"window_size": window_size, "alibi_slopes": alibi_slopes}
    bounds, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    seed = new_seed(q, dropout_p)
    if block_table is not None:
        check_tensor("cu_seqlens_k", cu_seqlens_k, q.device, (torch.int32,), cu_seqlens_q.shape)
        page_table(cu_seqlens_k[1:], k, v, None, block_table)
        is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
        is_readable = (
            k.shape[1] % PAGE_MULTIPLE == 0 and max(k.shape[3], v.shape[3]) <= MAX_HEAD_DIM
        )
        if is_readable and 0 < max_seqlen_q <= _FEW_QUERIES and not (is_trained or dropout_p):
            cache = k, v, cu_seqlens_k.diff(), block_table
            out, lse = paged_attention(q, cu_seqlens_q, max_seqlen_q, *cache, 0, options)
            return (out, lse, out.new_empty(0)) if return_attn_probs else out
        k, v = (packed_pages(x, block_table, cu_seqlens_k, max_seqlen_k) for x in (k, v))
    options |= {"dropout_p": dropout_p, "dropout_seed": seed, "deterministic": deterministic}
    out, lse = fmha_varlen(q, k, v, *bounds, *longest, return_lse=True, **options)
    if not (return_attn_probs and seed is not None):
        return (out, lse, out.new_empty(0)) if return_attn_probs else out
    q, k = map(padded, (q, k), bounds, longest)
    lengths = cu_seqlens_q.diff(), cu_seqlens_k.diff()
    scores = _options(softmax_scale, causal, window_size, softcap, dropout_p)
    return out, lse, signed_probabilities(q, k, lengths, alibi_slopes, seed, scores)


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
            [pages, page size, kv_heads, head_dim].
        k, v: [batch, new rows, kv_heads, head_dim].
        rotary_cos, rotary_sin: [positions, rotated width / 2]. They rotate `q` and `k`.
        cache_seqlens: an int, or int32 [batch]: the slots in use before the call; all by default.
        cache_batch_idx: int32, [batch]: the row of the caches that each sequence uses.
        cache_leftpad: int32, [batch]: how many of those slots are padding, at the start.
        block_table: int32, [batch, pages of a sequence].
        softmax_scale, causal, window_size, softcap, alibi_slopes: as for `flash_attn_func`.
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
    out, lse = cached_attention(
        q,
        Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table),
        NewRows(k, v),
        Rotation(rotary_cos, rotary_sin, rotary_interleaved),
        alibi_slopes=alibi_slopes,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
    )
    return (out, lse) if return_softmax_lse else out


def _options(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float, dropout_p: float
) -> Options:
    return Options(scale, window[0], 0 if causal else window[1], False, softcap, dropout_p)


def _unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        refuse_shape(name, packed, f"[..., {len(name)}, heads, head_dim]")
    return packed.unbind(-3)
