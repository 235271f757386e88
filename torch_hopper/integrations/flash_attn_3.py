"""The functions of FlashAttention-3's `flash_attn_interface`, with its arguments in its order.

`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernels, and have no effect here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..functional.attention import fmha, fmha_varlen
from ..ops.attention.inputs import E4M3
from ..runtime.checks import FLOATS, check_choice, check_tensor, floats_on, refuse, refuse_shape
from .flash_attn.cached_attention import Cache, NewRows, Rotation, cached_attention
from .flash_attn.checks import check_needed
from .flash_attn.varlen import used_rows_only

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
_ops = torch.ops.hopper


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a dense batch.

    Args:
        q: [batch, queries, heads, head_dim], in 16 bits or e4m3. With e4m3 there is no gradient,
            and the output is bf16.
        k, v: [batch, keys, kv_heads, head_dim], where `kv_heads` divides `heads`.
        qv: more of each query, which meets `v`. With it, a query may be 512 wide in all.
        q_descale, k_descale, v_descale: fp32, [batch, kv_heads]. They multiply e4m3 inputs.
        attention_chunk: must be 0; `flex_attention` takes any mask.
        return_attn_probs: also returns the [batch, heads, queries] log-sum-exp.

    The others are those of `fmha`.

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = flash_attn_func(q, k, v, None, True)
    """
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    q, k = _joined(q, k, qv, v)
    if scales := _scales(q, q_descale, k_descale, v_descale):
        outputs = _ops.scaled_fmha(q, k, v, *scales, **options)
    else:
        outputs = fmha(q, k, v, deterministic=deterministic, return_lse=True, **options)
    return outputs if return_attn_probs else outputs[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v in one tensor.

    Args:
        qkv: [batch, length, 3, heads, head_dim], or with `num_heads_q`
            [batch, length, num_heads_q + 2 * kv_heads, head_dim].

    Example:
        >>> out = flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4)
    """
    rest = qkv.shape[2] - num_heads_q if qkv.dim() == 4 and num_heads_q else 0
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif rest > 0 and rest % 2 == 0:
        q, k, v = qkv.split([num_heads_q, rest // 2, rest // 2], 2)
    else:
        accepted = "[batch, length, 3, heads, D] or [batch, length, num_heads_q + 2 * kv_heads, D]"
        refuse_shape("qkv", qkv, accepted)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale),
        *(window_size, attention_chunk, softcap),
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` within each of several packed sequences.

    Args:
        q: [total queries, heads, head_dim]. The log-sum-exp is [heads, total queries].
        k, v: [total keys, kv_heads, head_dim].
        cu_seqlens_q, cu_seqlens_k: int32, [sequences + 1]: the bounds of the sequences.
        max_seqlen_q, max_seqlen_k: any upper bounds of their lengths.
        seqused_q, seqused_k: int32, [sequences]: how many of their first rows count. The others
            get zeros, as outputs and as gradients.

    Example:
        >>> q, k, v = torch.randn(3, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> ends = torch.tensor([0, 120, 300], device="cuda", dtype=torch.int32)
        >>> out = flash_attn_varlen_func(q, k, v, ends, ends, 180, 180, causal=True)
    """
    for name, used in (("seqused_q", seqused_q), ("seqused_k", seqused_k)):
        if not (used is None or isinstance(used, Tensor)):
            refuse(name, used, "a tensor: arguments are in FlashAttention-3's order")
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    q, k = _joined(q, k, qv, v)
    bounds, scales = (cu_seqlens_q, cu_seqlens_k), _scales(q, q_descale, k_descale, v_descale)
    if not (seqused_q is None and seqused_k is None):
        bounds = used_rows_only(*bounds, seqused_q, seqused_k)
        scales = [s.repeat_interleave(3, 0) if s.numel() > 1 else s for s in scales]
    if scales:
        outputs = _ops._scaled_fmha_varlen(q, k, v, *bounds, *scales, **options)
    else:
        options |= {"deterministic": deterministic, "return_lse": True}
        outputs = fmha_varlen(q, k, v, *bounds, max_seqlen_q, max_seqlen_k, **options)
    return outputs if return_attn_probs else outputs[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, then attends to the caches. It has no gradient.

    Args:
        q: [batch, queries, heads, head_dim], or packed by `cu_seqlens_q` and `max_seqlen_q`.
        k_cache, v_cache: of `q`'s dtype, or e4m3 beside any `q`.
        k, v: of the caches' dtype; [batch, new rows, kv_heads, head_dim], or packed by
            `cu_seqlens_k_new`.
        qv: must be None.
        page_table: int32, [batch, pages of a sequence].
        rotary_seqlens: int32, [batch]: the first new positions; `cache_seqlens` by default.

    The others are those of `flash_attn_func`, and of flash-attn 2's function of this name.

    Example:
        >>> q = torch.randn(2, 1, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> cache = torch.randn(2, 256, 4, 64, device="cuda").to(torch.float8_e4m3fn)
        >>> out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=100)
    """
    if qv is not None:
        refuse("qv", "given", "None beside a cache")
    check_needed("cu_seqlens_q", cu_seqlens_q, max_seqlen_q=max_seqlen_q)
    check_needed("cu_seqlens_k_new", cu_seqlens_k_new, k=k)
    if q_descale is not None:
        k_descale = q_descale if k_descale is None else q_descale * k_descale
    outputs = cached_attention(
        q.bfloat16() if q.dtype == E4M3 else q,
        Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
        NewRows(k, v, cu_seqlens_k_new),
        Rotation(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        None if cu_seqlens_q is None else (cu_seqlens_q, max_seqlen_q or 0),
        scale_k=k_descale,
        scale_v=v_descale,
        num_splits=num_splits,
        **_options(softmax_scale, causal, window_size, attention_chunk, softcap),
    )
    return outputs if return_softmax_lse else outputs[0]


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over all keys, from attention over parts of them.

    Args:
        out_partial: [parts, batch, queries, heads, head_dim].
        lse_partial: [parts, batch, queries, heads]. Where it is -inf, the output may hold anything.
        out: where to write the output.
        out_dtype: that of `out_partial` by default.

    Returns:
        The output, and its [batch, queries, heads] log-sum-exp.

    Example:
        >>> parts = torch.randn(3, 2, 128, 4, 64, device="cuda")
        >>> out, lse = flash_attn_combine(parts, torch.randn(3, 2, 128, 4, device="cuda"))
    """
    device, dtype = out_partial.device, out_dtype or out_partial.dtype
    check_choice("out_dtype", dtype, floats_on(device, FLOATS))
    if out_partial.dim() != 5:
        refuse_shape("out_partial", out_partial, "[parts, batch, queries, heads, head_dim]")
    wide = torch.promote_types(out_partial.dtype, torch.float32)
    check_tensor("lse_partial", lse_partial, device, (wide,), out_partial.shape[:4])
    # Unlike a difference from the whole log-sum-exp, a softmax sums to 1 also far from zero.
    shares, is_empty = lse_partial.softmax(0).unsqueeze(4), lse_partial.unsqueeze(4) == -math.inf
    total = (shares * out_partial).masked_fill_(is_empty, 0).sum(0)
    if out is not None:
        check_tensor("out", out, device, (dtype,), total.shape)
    return total.to(dtype) if out is None else out.copy_(total), lse_partial.logsumexp(0)


def get_scheduler_metadata(*arguments: Any, **options: Any) -> None:
    """Our kernels have a dynamic tile scheduler, so nothing is planned ahead."""


def _options(
    scale: float | None, causal: bool, window_size: tuple[int, int], chunk: int, softcap: float
) -> dict[str, Any]:
    if chunk:
        refuse("attention_chunk", chunk, "0; flex_attention takes any mask")
    if isinstance(scale, bool) or not (isinstance(causal, int) and causal in (0, 1)):
        accepted = "a number and a flag: arguments are in FlashAttention-3's order"
        refuse("softmax_scale and causal", (scale, causal), accepted)
    window = tuple(window_size)
    return {"softmax_scale": scale, "causal": causal, "window_size": window, "softcap": softcap}


def _scales(q: Tensor, *descales: Tensor | None) -> list[Tensor]:
    """None for 16-bit inputs."""
    if q.dtype == E4M3:
        return [q.new_ones((), dtype=torch.float32) if x is None else x for x in descales]
    if any(x is not None for x in descales):
        refuse("the dtype of q", q.dtype, f"{E4M3} beside q_descale, k_descale or v_descale")
    return []


def _joined(q: Tensor, k: Tensor, qv: Tensor | None, v: Tensor) -> tuple[Tensor, Tensor]:
    """A score is `q . k + qv . v`."""
    if qv is None:
        return q, k
    if not isinstance(qv, Tensor) or q.dtype == E4M3:
        refuse("qv", "given", "None, or a tensor beside 16-bit inputs")
    check_tensor("qv", qv, q.device, (q.dtype,), (*q.shape[:-1], v.shape[-1]))
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)
