"""Attention as a user would write it, differentiated by autograd."""

import itertools
import math

import torch

from torch_hopper.reference.dropout import kept


def attention_of_logits(logits):
    """The weights and the log-sum-exp."""
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    lse = logits.logsumexp(-1).masked_fill(blind.squeeze(-1), -math.inf)
    return logits.softmax(-1).masked_fill(blind, 0), lse


def attention(
    q,
    k,
    v,
    sinks=None,
    bias=None,
    slopes=None,
    seed=None,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    align="bottom_right",
    softcap=0.0,
    dropout_p=0.0,
    deterministic=False,
    first_sequence=0,
):
    group = q.shape[2] // k.shape[2]
    k, v = (t.repeat_interleave(group, 2) for t in (k, v))
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    keys = torch.arange(k.shape[1], device=q.device)
    position = torch.arange(q.shape[1], device=q.device)[:, None]
    position = position + (k.shape[1] - q.shape[1]) * (align == "bottom_right")
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((left < 0) | (keys >= position - left)) & ((right < 0) | (keys <= position + right))
    if bias is not None and bias.dtype == torch.bool:
        visible = visible & bias
    elif bias is not None:
        visible = visible & (bias != -math.inf)
        scores = scores + bias
    if slopes is not None:
        scores = scores - slopes[..., None, None] * (position - keys).abs()
    logits = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights, lse = attention_of_logits(logits)
    weights = weights[..., : k.shape[1]].to(v.dtype)
    if dropout_p:
        weights = weights * kept(seed, dropout_p, weights.shape, first_sequence) / (1 - dropout_p)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def packed_attention(
    q,
    k,
    v,
    query_ends,
    key_ends,
    _longest_q,
    _longest_k,
    sinks=None,
    slopes=None,
    seed=None,
    **options,
):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full(q.shape[1::-1], -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    ranges = (
        itertools.starmap(slice, itertools.pairwise(e.tolist())) for e in (query_ends, key_ends)
    )
    for index, (queries, keys) in enumerate(zip(*ranges, strict=True)):
        own_slopes = slopes[index] if slopes is not None and slopes.dim() == 2 else slopes
        operands = q[None, queries], k[None, keys], v[None, keys], sinks, None, own_slopes, seed
        own_out, own_lse = attention(*operands, first_sequence=index, **options)
        out[queries], lse[:, queries] = own_out[0], own_lse[0]
    return out, lse
