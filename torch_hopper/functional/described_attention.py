"""A call of attention as data, which can be settled before its queries, keys and values exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..specs.attention.kernels import MAX_HEAD_DIM
from .attention import fmha, fmha_kvcache, fmha_varlen


class AttentionCall(NamedTuple):
    """All but q, k and v. At most one of `bias`, `cu_seqlens` and `cache_seqlens` is set."""

    keys: int
    """How many of the keys take part, from the first on."""
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softmax_scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    sinks: Tensor | None = None
    """[heads], or [batch, heads, queries, 1]."""
    bias: Tensor | None = None
    cu_seqlens: tuple[Tensor, Tensor] | None = None
    """Of the queries and of the keys, in the flattened batch."""
    cache_seqlens: Tensor | None = None
    """Only for one query a sequence, without dropout or a gradient."""


def attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The tensors and the result are [batch, length, heads, D]."""
    if call.keys != k.shape[1]:
        k, v = k[:, : call.keys], v[:, : call.keys]
    options: dict[str, Any] = {
        "softmax_scale": call.softmax_scale,
        "causal": call.causal,
        "window_size": call.window_size,
        "softcap": call.softcap,
        "return_lse": True,
    }
    training: dict[str, Any] = {"dropout_p": call.dropout_p, "deterministic": call.deterministic}
    by_token = call.sinks if call.sinks is not None and call.sinks.dim() == 4 else None
    sinks, lengths = call.sinks if by_token is None else None, call.cache_seqlens
    if call.cu_seqlens is not None:
        queries, keys, values = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        (cu_q, cu_k), total_q, total_k = call.cu_seqlens, queries.shape[0], keys.shape[0]
        out, lse = fmha_varlen(
            queries, keys, values, cu_q, cu_k, total_q, total_k, sinks, **options, **training
        )
        out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    elif lengths is not None and max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM:
        out, lse = fmha_kvcache(q, k, v, lengths, sinks, **options)
    else:
        bias = call.bias if lengths is None else filled_slots(lengths, call.keys)
        out, lse = fmha(q, k, v, sinks, bias, **options, **training)
    if by_token is None:
        return out
    # The kernels take a sink for each head, so each row is scaled by the share that its own leaves.
    return (out * torch.sigmoid(lse.unsqueeze(3) - by_token).transpose(1, 2)).to(out.dtype)


def filled_slots(cache_seqlens: Tensor, slots: int) -> Tensor:
    """As a bool bias."""
    return torch.arange(slots, device=cache_seqlens.device) < cache_seqlens[:, None, None, None]
