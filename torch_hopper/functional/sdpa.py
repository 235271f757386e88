"""Attention with the signature and the layout of PyTorch's SDPA."""

import math

import torch
from torch import Tensor

from ..runtime.checks import broadcasts, refuse, refuse_shape
from .attention import fmha


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` on our kernels.

    Args:
        query: [..., Hq, Sq, D], fp16 or bf16.
        key: [..., Hkv, Sk, D].
        value: [..., Hkv, Sk, Dv].
        attn_mask: broadcasts to [..., Hq, Sq, Sk]; bool or additive.
        is_causal: a causal mask, aligned to the top left.
        scale: `D ** -0.5` by default.
        enable_gqa: lets Hkv be any divisor of Hq.

    Returns:
        [..., Hq, Sq, Dv].

    Example:
        >>> q, k, v = torch.randn(3, 2, 8, 128, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.scaled_dot_product_attention(q, k, v, is_causal=True).shape
        torch.Size([2, 8, 128, 64])
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.is_nested:
            refuse(name, "a nested tensor", "dense; fmha_varlen takes packed sequences")
        if tensor.dim() < 2:
            refuse_shape(name, tensor, "[..., length, head_dim]")
    align = "top_left"
    # `causal_lower_right` and `causal_upper_left` give tensors that hold only their alignment.
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        if is_causal:
            refuse("is_causal", True, "False beside a CausalBias")
        align = "bottom_right" if variant.name == "LOWER_RIGHT" else "top_left"
        attn_mask, is_causal = None, True

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or v.shape[:-3] != batch:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    if attn_mask is not None and rank > 4:
        scores = [*batch, *q.shape[-3:-1], k.shape[-2]]
        if not broadcasts(attn_mask.shape, scores):
            refuse_shape("attn_mask", attn_mask, f"broadcastable to {scores}")
        attn_mask = _one_batch(_with_rank(attn_mask, rank), batch)
    q, k, v = (_one_batch(tensor, batch).transpose(1, 2) for tensor in (q, k, v))
    out = fmha(
        q,
        k,
        v,
        bias=attn_mask,
        softmax_scale=scale,
        causal=is_causal,
        align=align,
        dropout_p=dropout_p,
    ).transpose(1, 2)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _one_batch(tensor: Tensor, batch: torch.Size) -> Tensor:
    if tensor.shape[:-3] != batch:
        tensor = tensor.expand(*batch, -1, -1, -1)
    return tensor.flatten(0, -4)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Gives k and v the same number of heads, which divides that of q."""
    if q.shape[-3] == 1 and not enable_gqa:
        q = _repeat_heads(q, max(k.shape[-3], v.shape[-3]))
    heads = q.shape[-3]
    for name, count in (("key", k.shape[-3]), ("value", v.shape[-3])):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            accepted = f"1, query's {heads}, or with enable_gqa a divisor of that"
            refuse(f"the number of heads of {name}", count, accepted)
    if k.shape[-3] == v.shape[-3]:
        return q, k, v
    shared = math.lcm(k.shape[-3], v.shape[-3])
    return q, _repeat_heads(k, shared), _repeat_heads(v, shared)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    given = tensor.shape[-3]
    return tensor if given == heads else tensor.repeat_interleave(heads // given, dim=-3)
