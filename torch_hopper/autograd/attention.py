"""Gradients and autocast of attention."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.fmha import (
    BackwardWithDelta,
    Fmha,
    FmhaBackward,
    FmhaVarlen,
    FmhaVarlenBackward,
)
from ..ops.attention.inputs import check_differentiable
from ..ops.attention.kvcache import FmhaKvcache
from ..ops.checks import refuse
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, *tensors: Any) -> tuple:
    q, _, v, *_, bias, slopes, _ = tensors
    check_differentiable(q, v)
    for name, tensor in (("bias", bias), ("alibi_slopes", slopes)):
        if tensor is not None and tensor.requires_grad:
            refuse(f"{name}.requires_grad", True, "False: it gets no gradient, so detach it")
    ctx.set_materialize_grads(False)
    return tensors


def _save_dense(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.longest = None
    return _save(ctx, *args[:3], *outputs, None, None, *args[3:])


def _save_packed(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.longest = args[5:7]
    return _save(ctx, *args[:3], *outputs, *args[3:5], args[7], None, *args[8:])


def _backward(ctx: Context, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple:
    q, k, v, out, lse, *bounds, sinks, bias, slopes, seed = ctx.saved_tensors
    saved = torch.zeros_like(out) if grad_out is None else grad_out, q, k, v, out, lse
    before_sinks = [None] * (4 if ctx.longest else 0)
    if sinks is not None and needs_of(ctx)[3 + len(before_sinks)]:
        arguments = *saved, *bounds, grad_lse, bias, slopes, seed
        *gradients, delta = BackwardWithDelta.op(*arguments, **ctx.options)
        shares = torch.where(lse == -math.inf, 0, (sinks.unsqueeze(1) - lse).exp() * delta)
        grad_sinks = -shares.sum(-1 if ctx.longest else (0, -1))
        return *gradients, *before_sinks, grad_sinks.to(sinks.dtype)
    if ctx.longest:
        arguments = *saved, *bounds, *ctx.longest, grad_lse, slopes, seed
        return FmhaVarlenBackward.op(*arguments, **ctx.options)
    return FmhaBackward.op(*saved, grad_lse, bias, slopes, seed, **ctx.options)


register_gradient(Fmha, _save_dense, _backward)
register_gradient(FmhaVarlen, _save_packed, _backward)
register_autocast(Fmha.op, cast=range(3))
register_autocast(FmhaVarlen.op, cast=range(3))
register_autocast(FmhaKvcache.op, cast=range(3))
register_no_gradient(FmhaKvcache)
register_no_gradient(FmhaBackward)
register_no_gradient(FmhaVarlenBackward)
register_no_gradient(BackwardWithDelta)
