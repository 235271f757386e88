"""Gradients and autocast of attention."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.flex import Flex, FlexBackward
from ..ops.attention.fmha import (
    BackwardWithBias,
    BackwardWithDelta,
    Fmha,
    FmhaBackward,
    FmhaVarlen,
    FmhaVarlenBackward,
)
from ..ops.attention.inputs import check_differentiable
from ..ops.attention.kvcache import FmhaKvcache
from ..ops.attention.scaled import ScaledFmhaVarlen
from ..runtime.checks import refuse
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, *tensors: Any) -> tuple:
    slopes = tensors[-2]
    if slopes is not None and slopes.requires_grad:
        refuse("alibi_slopes.requires_grad", True, "False: it gets no gradient, so detach it")
    ctx.set_materialize_grads(False)
    return tensors


def _save_dense(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.longest = None
    return _save(ctx, *args[:3], *outputs, None, None, *args[3:])


def _save_packed(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.longest = args[5:7]
    return _save(ctx, *args[:3], *outputs, *args[3:5], args[7], None, *args[8:])


def _grad_sinks(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    shares = torch.where(lse == -math.inf, 0, (sinks.unsqueeze(1) - lse).exp() * delta)
    return -shares.sum(-1 if lse.dim() == 2 else (0, -1)).to(sinks.dtype)


def _backward(ctx: Context, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple:
    q, k, v, out, lse, *bounds, sinks, bias, slopes, seed = ctx.saved_tensors
    saved = torch.zeros_like(out) if grad_out is None else grad_out, q, k, v, out, lse
    before_sinks = [None] * (4 if ctx.longest else 0)
    if bias is not None and needs_of(ctx)[4]:
        arguments: tuple = *saved, grad_lse, bias, slopes, seed
        *gradients, delta, grad_bias = BackwardWithBias.op(*arguments, **ctx.options)
        return *gradients, _grad_sinks(sinks, lse, delta) if needs_of(ctx)[3] else None, grad_bias
    if sinks is not None and needs_of(ctx)[3 + len(before_sinks)]:
        arguments = *saved, *bounds, grad_lse, bias, slopes, seed
        *gradients, delta = BackwardWithDelta.op(*arguments, **ctx.options)
        return *gradients, *before_sinks, _grad_sinks(sinks, lse, delta)
    if ctx.longest:
        arguments = *saved, *bounds, *ctx.longest, grad_lse, slopes, seed
        return FmhaVarlenBackward.op(*arguments, **ctx.options)
    return FmhaBackward.op(*saved, grad_lse, bias, slopes, seed, **ctx.options)


def _save_flex(ctx: Context, args: tuple, outputs: Any) -> tuple:
    q, k, v, lists, mask_tensors, *score_tensors = args
    if lists:
        check_differentiable(q, v)
    ctx.set_materialize_grads(False)
    ctx.counts = len(lists), len(mask_tensors)
    return *outputs, q, k, v, *lists, *mask_tensors, *(t for t in score_tensors if t is not None)


def _flex_backward(ctx: Context, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple:
    out, lse, q, k, v, *rest = ctx.saved_tensors
    first, second = accumulate(ctx.counts)
    tensors, needs = rest[second:], needs_of(ctx)[5:]
    *gradients, whole = FlexBackward.op(
        *(torch.zeros_like(out) if grad_out is None else grad_out, out, lse, grad_lse),
        *(q, k, v, rest[:first], rest[first:second], *tensors),
        learned=sum(needs[index] << index for index in range(len(tensors))),
        **ctx.options,
    )
    gradients += None, None
    for tensor, is_needed in zip(tensors, needs, strict=False):
        if is_needed:
            own, whole = whole.tensor_split([tensor.numel()])
        gradients.append(own.view(tensor.shape).to(tensor.dtype) if is_needed else None)
    return tuple(gradients)


register_gradient(Flex, _save_flex, _flex_backward)
register_autocast(Flex.op, cast=range(3))
register_no_gradient(FlexBackward)
register_gradient(Fmha, _save_dense, _backward)
register_gradient(FmhaVarlen, _save_packed, _backward)
register_autocast(Fmha.op, cast=range(3))
register_autocast(FmhaVarlen.op, cast=range(3))
register_autocast(FmhaKvcache.op, cast=range(3))
register_no_gradient(FmhaKvcache)
register_no_gradient(FmhaBackward)
register_no_gradient(FmhaVarlenBackward)
register_no_gradient(BackwardWithDelta)
register_no_gradient(BackwardWithBias)
register_no_gradient(ScaledFmhaVarlen)
