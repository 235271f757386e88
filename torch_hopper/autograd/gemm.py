"""Gradients and autocast of the matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..ops.gemm import Gemm, GemmAccumulate, GemmList, GroupedGemm
from ..ops.gemm_launch import as_matrix
from ..ops.linear import ActivationBackward, Linear, LinearAct
from .registry import (
    Context,
    register_autocast,
    register_gradient,
    register_mutation,
    register_no_gradient,
)


def save_operands(ctx: Context, args: tuple, options: dict[str, Any], *more: Tensor | None) -> None:
    """Saves the first two arguments. Of the others, only shapes and dtypes are needed."""
    ctx.save_for_backward(*args[:2], *more)
    ctx.addends = [
        (t.shape, t.dtype) if t is not None and t.requires_grad else None for t in args[2:]
    ]
    ctx.needs, ctx.options = (args[0].requires_grad, args[1].requires_grad), options


def addend_gradients(ctx: Context, grad: Tensor) -> list[Tensor | None]:
    return [like and grad.sum_to_size(like[0]).to(like[1]) for like in ctx.addends]


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _product_like(operand: Tensor, left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """`left @ right` as the gradient of `operand`: in its layout, and summed over a broadcast."""
    if operand.dim() < left.dim():  # then both factors are batches
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    if _is_column_major(operand):
        return Gemm.op(right.mT, left.mT, alpha=alpha).mT
    return Gemm.op(left, right, alpha=alpha)


def _gemm_backward(ctx: Context, grad: Tensor) -> tuple:
    (a, b), alpha = ctx.saved_tensors, ctx.options.get("alpha", 1.0)
    narrow, (grad_bias, grad_c) = grad.to(a.dtype), addend_gradients(ctx, grad)
    return (
        _product_like(a, narrow, b.mT, alpha) if ctx.needs[0] else None,
        _product_like(b, a.mT, narrow, alpha) if ctx.needs[1] else None,
        grad_bias,
        None if grad_c is None else grad_c * ctx.options.get("beta", 1.0),
    )


def _linear_backward(ctx: Context, grad: Tensor) -> tuple:
    source, weight = ctx.saved_tensors
    return _layer_gradients(ctx, source, weight, grad)


def _layer_gradients(ctx: Context, source: Tensor, weight: Tensor, grad: Tensor) -> tuple:
    narrow = grad.to(source.dtype)
    return (
        Linear.op(narrow, weight.T) if ctx.needs[0] else None,
        _product_like(weight, as_matrix(narrow).T, as_matrix(source), 1.0)
        if ctx.needs[1]
        else None,
        *addend_gradients(ctx, grad),
    )


def _save_linear_act(ctx: Context, args: tuple, options: dict[str, Any], outputs: Any) -> None:
    ctx.set_materialize_grads(False)
    save_operands(ctx, args, options, args[2], outputs[1])


def _linear_act_backward(ctx: Context, grad_out: Tensor | None, grad_saved: Tensor | None) -> tuple:
    *layer, saved = ctx.saved_tensors
    if grad_out is None:
        return () if grad_saved is None else _layer_gradients(ctx, layer[0], layer[1], grad_saved)
    saved = Linear.op(*layer) if saved is None else saved
    grad = ActivationBackward.op(grad_out, saved, ctx.options["activation"])
    return _layer_gradients(
        ctx, layer[0], layer[1], grad if grad_saved is None else grad + grad_saved
    )


def _grouped_backward(ctx: Context, grad: Tensor) -> tuple:
    a, b, offs = ctx.saved_tensors
    grad, grad_a, grad_b, grad_bias = grad.to(a.dtype), None, None, None
    if ctx.needs[0]:
        grad_a = (
            GroupedGemm.op(grad, b.mT, offs) if b.dim() == 3 else GroupedGemm.op(b, grad.mT, offs).T
        )
    if ctx.needs[1]:
        flips = b.dim() == 3 and _is_column_major(b)
        grad_b = GroupedGemm.op(grad.T, a, offs).mT if flips else GroupedGemm.op(a.T, grad, offs)
    if bias := ctx.addends[1]:
        ones = grad.new_ones(grad.shape[0], 8).T[:1]
        grad_bias = GroupedGemm.op(
            ones, grad, offs, out_dtype=torch.promote_types(grad.dtype, torch.float32)
        )
        grad_bias = grad_bias.squeeze(1).to(bias[1])
    return grad_a, grad_b, None, grad_bias


def _list_backward(ctx: Context, *grads: Tensor) -> tuple:
    operands = ctx.saved_tensors
    a, b = operands[: len(grads)], operands[len(grads) :]
    narrow = [grad.to(a[0].dtype) for grad in grads]
    pairs = [
        *zip(narrow, (x.T for x in b), strict=True),
        *zip((x.T for x in a), narrow, strict=True),
    ]
    needed = ctx.needs_input_grad[2:]
    left, right = zip(
        *(pair for pair, needs in zip(pairs, needed, strict=True) if needs), strict=True
    )
    gradients = iter(GemmList.op(list(left), list(right)))
    return tuple(next(gradients) if needs else None for needs in needed)


register_gradient(
    Gemm, lambda ctx, args, options, _: save_operands(ctx, args, options), _gemm_backward
)
register_gradient(
    Linear, lambda ctx, args, options, _: save_operands(ctx, args, options), _linear_backward
)
register_gradient(LinearAct, _save_linear_act, _linear_act_backward)
register_gradient(
    GroupedGemm,
    lambda ctx, args, options, _: save_operands(ctx, args, options, args[2]),
    _grouped_backward,
)
register_gradient(
    GemmList, lambda ctx, args, *_: ctx.save_for_backward(*args), _list_backward, lists=True
)
register_mutation(GemmAccumulate)
register_no_gradient(ActivationBackward)
register_autocast(Gemm.op, cast=(0, 1))
register_autocast(GemmAccumulate.op, cast=(1, 2))
register_autocast(GemmList.op, cast=(0, 1))
register_autocast(GroupedGemm.op, cast=(0, 1))
register_autocast(Linear.op, cast=(0, 1))
register_autocast(LinearAct.op, cast=(0, 1))
