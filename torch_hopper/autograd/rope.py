"""Gradients of RoPE."""

from typing import Any

from torch import Tensor

from ..ops.rope.concatenate import ConcatenateHeads
from ..ops.rope.joined import WEIGHTS, JoinedHeads, JoinedHeadsBackward
from ..ops.rope.rope import Rope, RopeBackward, SplitHeads, SplitHeadsBackward
from ..runtime.checks import refuse
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _check_tables(cos: Tensor, sin: Tensor) -> None:
    if cos.requires_grad or sin.requires_grad:
        name = "cos" if cos.requires_grad else "sin"
        refuse(f"{name}.requires_grad", True, "False: it gets no gradient, so detach it")


def _save(
    ctx: Context, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None
) -> tuple:
    _check_tables(cos, sin)
    return None if weight is None else x, cos, sin, weight


def _backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    of_x, of_weight = RopeBackward.op(grad, *ctx.saved_tensors, **ctx.options)
    return {"x": of_x, "norm_weight": of_weight}


def _save_split(
    ctx: Context,
    outputs: tuple,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    heads: list[int],
) -> tuple:
    _check_tables(cos, sin)
    return None if q_weight is k_weight is None else qkv, cos, sin, q_weight, k_weight


def _split_backward(ctx: Context, needs: Needs, *grads: Tensor) -> Gradients:
    of_qkv, of_q, of_k = SplitHeadsBackward.op(*grads, *ctx.saved_tensors, **ctx.options)
    return {"qkv": of_qkv, "q_weight": of_q, "k_weight": of_k}


def _save_joined(ctx: Context, outputs: tuple, *args: Any) -> tuple:
    streams, (cos, sin, *weights, _heads, copies_values) = args[:2], args[2:]
    _check_tables(cos, sin)
    if not copies_values:
        refuse("copies_values", False, "True, if the op itself is differentiated")
    ctx.lengths = [stream.shape[1] for stream in streams if stream is not None]
    has_norm = any(weight is not None for weight in weights)
    return *(streams if has_norm else (None, None)), cos, sin, *weights


def _joined_backward(ctx: Context, needs: Needs, *grads: Tensor) -> Gradients:
    found = JoinedHeadsBackward.op(*grads, *ctx.saved_tensors, ctx.lengths, **ctx.options)
    return dict(zip(("first", "second", *WEIGHTS), found, strict=True))


def _save_widths(ctx: Context, out: Tensor, *parts: Tensor) -> tuple:
    ctx.widths = [part.shape[-1] for part in parts]
    return ()


def _concatenate_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    return dict(zip(("first", "second"), grad.split_with_sizes(ctx.widths, -1), strict=True))


register_gradient(ConcatenateHeads, _save_widths, _concatenate_backward)
register_gradient(JoinedHeads, _save_joined, _joined_backward, is_pure=True)
register_no_gradient(JoinedHeadsBackward)
register_gradient(Rope, _save, _backward, is_pure=True)
register_gradient(SplitHeads, _save_split, _split_backward, is_pure=True)
register_no_gradient(RopeBackward)
register_no_gradient(SplitHeadsBackward)
