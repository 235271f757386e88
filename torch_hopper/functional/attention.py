"""Attention."""

from typing import Any

import torch
from torch import Tensor


def _seed(q: Tensor, dropout_p: float, given: Tensor | None) -> Tensor | None:
    """Drawn on the device, so that checkpointing repeats it and a CUDA graph's replay does not."""
    if given is None and dropout_p > 0:
        return torch.randint(2**63 - 1, (), device=q.device)
    return given


def fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_seed: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "bottom_right",
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention over [batch, length, heads, head_dim] tensors.

    Returns the output, or with `return_lse` also its [batch, heads, length] log-sum-exp.
    """
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "causal": causal}
    if window_size != (-1, -1) or align != "bottom_right":
        options.update(window_size=window_size, align=align)
    if softcap != 0 or dropout_p != 0 or deterministic:
        options.update(softcap=softcap, dropout_p=dropout_p, deterministic=deterministic)
    seed = _seed(q, dropout_p, dropout_seed)
    outputs = torch.ops.hopper.fmha.default(q, k, v, sinks, bias, alibi_slopes, seed, **options)
    return outputs if return_lse else outputs[0]


def fmha_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_seed: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention within each of the sequences that are packed into [total, heads, head_dim] tensors.

    It takes the options of `fmha`. The log-sum-exp is [heads, total].
    """
    outputs = torch.ops.hopper.fmha_varlen.default(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        *(sinks, alibi_slopes, _seed(q, dropout_p, dropout_seed)),
        dropout_p=dropout_p,
        **options,
    )
    return outputs if return_lse else outputs[0]


def fmha_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention over a contiguous or paged cache, which it only reads.

    It takes the op's options.
    """
    arguments = q, k_cache, v_cache, cache_seqlens, sinks, block_table
    outputs = torch.ops.hopper.fmha_kvcache.default(*arguments, **options)
    return outputs if return_lse else outputs[0]
