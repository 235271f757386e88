"""Gradients and autocast of the GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ..ops.gemm.gemm import Gemm, GemmAccumulate, GemmList, GroupedGemm
from ..ops.gemm.linear import ActivationBackward, Linear, LinearAct
from ..ops.gemm.matrices import is_column_major
from ..ops.gemm.mlp import BackwardThroughActivation, LinearOfActivation
from ..runtime.launching import as_matrix
from ..specs.gemm.parts import GATED
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_mutation, register_no_gradient


def _save_operands(ctx: Context, args: tuple, _: Any) -> tuple:
    return args[:2]


def _addend_gradients(ctx: Context, grad: Tensor, count: int) -> list[Tensor | None]:
    """The autograd engine sums each to its addend's shape, and gives it that dtype."""
    return [grad if needs else None for needs in needs_of(ctx)[2 : 2 + count]]


def _weight_dtype(ctx: Context) -> torch.dtype | None:
    return torch.float32 if ctx.has_master else None


def _product_like(operand: Tensor, left: Tensor, right: Tensor, **options: Any) -> Tensor:
    """`left @ right` as the gradient of `operand`: in its layout, and summed over a broadcast."""
    if operand.dim() < left.dim():  # then both factors are batches
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    if is_column_major(operand):
        return Gemm.op(right.mT, left.mT, **options).mT
    return Gemm.op(left, right, **options)


def _gemm_backward(ctx: Context, grad: Tensor) -> tuple:
    (a, b), alpha, needs = ctx.saved_tensors, ctx.options.get("alpha", 1.0), needs_of(ctx)
    narrow, beta = grad.to(a.dtype), ctx.options.get("beta", 1.0)
    return (
        _product_like(a, narrow, b.mT, alpha=alpha) if needs[0] else None,
        _product_like(b, a.mT, narrow, alpha=alpha) if needs[1] else None,
        grad if needs[2] else None,
        (grad if beta == 1 else grad * beta) if needs[3] else None,
    )


def _weight_gradient(ctx: Context, source: Tensor, weight: Tensor, grad: Tensor) -> Tensor | None:
    if not needs_of(ctx)[1]:
        return None
    return _product_like(weight, as_matrix(grad).T, as_matrix(source), out_dtype=_weight_dtype(ctx))


def _layer_gradients(ctx: Context, source: Tensor, weight: Tensor, grad: Tensor) -> tuple:
    narrow = grad.to(source.dtype)
    grad_input = Linear.op(narrow, weight.T) if needs_of(ctx)[0] else None
    return grad_input, _weight_gradient(ctx, source, weight, narrow)


def _linear_backward(ctx: Context, grad: Tensor) -> tuple:
    source, weight = ctx.saved_tensors
    return *_layer_gradients(ctx, source, weight, grad), *_addend_gradients(ctx, grad, 2)


def _save_linear_act(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.set_materialize_grads(False)
    return *args, outputs[1]


def _linear_act_backward(ctx: Context, grad_out: Tensor | None, grad: Tensor | None) -> tuple:
    source, weight, bias, saved = ctx.saved_tensors
    if grad_out is not None:
        saved = Linear.op(source, weight, bias) if saved is None else saved
        through = ActivationBackward.op(grad_out, saved, ctx.options["activation"])
        grad = through if grad is None else through + grad
    if grad is None:
        return ()
    return *_layer_gradients(ctx, source, weight, grad), *_addend_gradients(ctx, grad, 1)


def _linear_of_activation_backward(ctx: Context, grad: Tensor) -> tuple:
    (weight, saved), activation = ctx.saved_tensors, ctx.options["activation"]
    parts = BackwardThroughActivation.op(grad, weight, saved, activation)
    return (
        None,
        _weight_gradient(ctx, parts[..., -1, :], weight, grad),
        *_addend_gradients(ctx, grad, 1),
        parts[..., :2, :].flatten(-2) if activation in GATED else parts[..., 0, :],
    )


def _grouped_backward(ctx: Context, grad: Tensor) -> tuple:
    (a, b, offs), needs = ctx.saved_tensors, needs_of(ctx)
    grad, grad_a, grad_b, grad_bias = grad.to(a.dtype), None, None, None
    if needs[0]:
        grad_a = (
            GroupedGemm.op(grad, b.mT, offs) if b.dim() == 3 else GroupedGemm.op(b, grad.mT, offs).T
        )
    if needs[1]:
        flips = b.dim() == 3 and is_column_major(b)
        factors = (grad.T, a) if flips else (a.T, grad)
        grad_b = GroupedGemm.op(*factors, offs, out_dtype=_weight_dtype(ctx))
        grad_b = grad_b.mT if flips else grad_b
    if needs[3]:
        ones = grad.new_ones(grad.shape[0], 8).T[:1]
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad_bias = GroupedGemm.op(ones, grad, offs, out_dtype=wide).squeeze(1)
    return grad_a, grad_b, None, grad_bias


def _list_backward(ctx: Context, *grads: Tensor) -> tuple:
    operands = ctx.saved_tensors
    a, b = operands[: len(grads)], operands[len(grads) :]
    narrow = [grad.to(a[0].dtype) for grad in grads]
    pairs = [
        *zip(narrow, (x.T for x in b), strict=True),
        *zip((x.T for x in a), narrow, strict=True),
    ]
    needed = needs_of(ctx)[: len(operands)]
    left, right = zip(
        *(pair for pair, needs in zip(pairs, needed, strict=True) if needs), strict=True
    )
    gradients = iter(GemmList.op(list(left), list(right)))
    return tuple(next(gradients) if needs else None for needs in needed)


register_gradient(Gemm, _save_operands, _gemm_backward)
register_gradient(Linear, _save_operands, _linear_backward)
register_gradient(LinearAct, _save_linear_act, _linear_act_backward)
register_gradient(
    LinearOfActivation, lambda ctx, args, _: (args[1], args[3]), _linear_of_activation_backward
)
register_gradient(GroupedGemm, lambda ctx, args, _: args[:3], _grouped_backward)
register_gradient(GemmList, None, _list_backward, lists=True)
register_mutation(GemmAccumulate)
register_no_gradient(ActivationBackward)
register_no_gradient(BackwardThroughActivation)
register_autocast(Gemm.op, cast=(0, 1))
register_autocast(GemmAccumulate.op, cast=(1, 2))
register_autocast(GemmList.op, cast=(0, 1))
for _layer in (GroupedGemm, Linear, LinearAct, LinearOfActivation):
    register_autocast(_layer.op, cast=(0, 1), takes_master=True)
