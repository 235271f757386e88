"""Gradients of attention."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from ..ops.attention.flex import SCORE_TENSORS, Flex, FlexBackward
from ..ops.attention.fmha import (
    BackwardWithBias,
    BackwardWithDelta,
    Fmha,
    FmhaBackward,
    FmhaVarlen,
    FmhaVarlenBackward,
    JoinedBackward,
)
from ..ops.attention.inputs import check_differentiable
from ..ops.attention.kvcache import FmhaKvcache
from ..ops.attention.scaled import ScaledFmha, ScaledFmhaVarlen
from ..runtime.checks import refuse
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _start_node(ctx: Context, slopes: Tensor | None, longest: tuple[int, int] | None) -> None:
    if slopes is not None and slopes.requires_grad:
        refuse("alibi_slopes.requires_grad", True, "False: it gets no gradient, so detach it")
    ctx.set_materialize_grads(False)
    ctx.longest = longest


def _save_dense(
    ctx: Context,
    outputs: tuple,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    slopes: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple:
    _start_node(ctx, slopes, None)
    return q, k, v, *outputs, None, None, sinks, bias, slopes, seed


def _save_packed(
    ctx: Context,
    outputs: tuple,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple:
    _start_node(ctx, slopes, (max_seqlen_q, max_seqlen_k))
    return q, k, v, *outputs, cu_seqlens_q, cu_seqlens_k, sinks, None, slopes, seed


def _grad_sinks(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    shares = torch.where(lse == -math.inf, 0, (sinks.unsqueeze(1) - lse).exp() * delta)
    return -shares.sum(-1 if lse.dim() == 2 else (0, -1)).to(sinks.dtype)


def _backward(
    ctx: Context, needs: Needs, grad_out: Tensor | None, grad_lse: Tensor | None
) -> Gradients:
    q, k, v, out, lse, *bounds, sinks, bias, slopes, seed = ctx.saved_tensors
    saved = torch.zeros_like(out) if grad_out is None else grad_out, q, k, v, out, lse
    if bias is not None and needs.bias:
        arguments: tuple = *saved, grad_lse, bias, slopes, seed
        dq, dk, dv, delta, dbias = BackwardWithBias.op(*arguments, **ctx.options)
        dsinks = _grad_sinks(sinks, lse, delta) if needs.sinks else None
        return {"q": dq, "k": dk, "v": dv, "sinks": dsinks, "bias": dbias}
    if needs.sinks:
        arguments = *saved, *bounds, grad_lse, bias, slopes, seed
        dq, dk, dv, delta = BackwardWithDelta.op(*arguments, **ctx.options)
        return {"q": dq, "k": dk, "v": dv, "sinks": _grad_sinks(sinks, lse, delta)}
    if ctx.longest:
        arguments = *saved, *bounds, *ctx.longest, grad_lse, slopes, seed
        dq, dk, dv = FmhaVarlenBackward.op(*arguments, **ctx.options)
    else:
        dq, dk, dv = FmhaBackward.op(*saved, grad_lse, bias, slopes, seed, **ctx.options)
    return {"q": dq, "k": dk, "v": dv}


def _save_flex(
    ctx: Context,
    outputs: tuple,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_lists: list[Tensor],
    mask_tensors: list[Tensor],
    *score_tensors: Tensor | None,
) -> tuple:
    if block_lists:
        check_differentiable(q, v)
    ctx.set_materialize_grads(False)
    ctx.counts = len(block_lists), len(mask_tensors)
    return *outputs, q, k, v, *block_lists, *mask_tensors, *score_tensors


def _flex_backward(
    ctx: Context, needs: Needs, grad_out: Tensor | None, grad_lse: Tensor | None
) -> Gradients:
    out, lse, q, k, v, *lists = ctx.saved_tensors
    masks_start, scores_start = accumulate(ctx.counts)
    block_lists, mask_tensors = lists[:masks_start], lists[masks_start:scores_start]
    score_tensors: list[Tensor] = []
    learned, learned_bits = {}, 0
    for name, tensor in zip(SCORE_TENSORS, lists[scores_start:], strict=False):
        if getattr(needs, name):
            learned[name], learned_bits = tensor, learned_bits | 1 << len(score_tensors)
        if tensor is not None:
            score_tensors.append(tensor)
    dq, dk, dv, joined = FlexBackward.op(
        *(torch.zeros_like(out) if grad_out is None else grad_out, out, lse, grad_lse),
        *(q, k, v, block_lists, mask_tensors, *score_tensors),
        learned=learned_bits,
        **ctx.options,
    )
    gradients = {"q": dq, "k": dk, "v": dv}
    for name, tensor in learned.items():
        flat, joined = joined.tensor_split([tensor.numel()])
        gradients[name] = flat.view(tensor.shape).to(tensor.dtype)
    return gradients


register_gradient(Flex, _save_flex, _flex_backward, is_pure=True)
register_no_gradient(FlexBackward)
register_gradient(Fmha, _save_dense, _backward, is_pure=True)
register_gradient(FmhaVarlen, _save_packed, _backward, is_pure=True)
register_no_gradient(FmhaKvcache)
register_no_gradient(FmhaBackward)
register_no_gradient(FmhaVarlenBackward)
register_no_gradient(BackwardWithDelta)
register_no_gradient(BackwardWithBias)
register_no_gradient(JoinedBackward)
register_no_gradient(ScaledFmha)
register_no_gradient(ScaledFmhaVarlen)
