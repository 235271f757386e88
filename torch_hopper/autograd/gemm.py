"""Gradients of the GEMMs."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..ops.gemm.back_to_back import BackToBack
from ..ops.gemm.gemm import Gemm, GemmAccumulate, GemmList, GroupedGemm
from ..ops.gemm.linear import ActivationBackward, Linear, LinearAct
from ..ops.gemm.matrices import is_column_major
from ..ops.gemm.mlp import BackwardThroughActivation, LinearOfActivation
from ..runtime.launching import as_matrix
from ..specs.gemm.parts import GATED
from .registry import (
    Context,
    Gradients,
    Needs,
    register_gradient,
    register_mutation,
    register_no_gradient,
)


def save_operands(
    ctx: Context, out: Tensor, a: Tensor, b: Tensor, bias: Any = None, addend: Any = None
) -> tuple:
    """An addend's gradient is the output's. The engine sums it to its shape, in its dtype."""
    return a, b


def _weight_dtype(ctx: Context) -> torch.dtype | None:
    return torch.float32 if ctx.has_master else None


def _product_like(operand: Tensor, left: Tensor, right: Tensor, **options: Any) -> Tensor:
    """`left @ right` as the gradient of `operand`: in its layout, and summed over a broadcast."""
    if operand.dim() < left.dim():  # then both factors are batches
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    if is_column_major(operand):
        return Gemm.op(right.mT, left.mT, **options).mT
    return Gemm.op(left, right, **options)


def _gemm_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    (a, b), alpha = ctx.saved_tensors, ctx.options.get("alpha", 1.0)
    narrow, beta = grad.to(a.dtype), ctx.options.get("beta", 1.0)
    return {
        "a": _product_like(a, narrow, b.mT, alpha=alpha) if needs.a else None,
        "b": _product_like(b, a.mT, narrow, alpha=alpha) if needs.b else None,
        "bias": grad if needs.bias else None,
        "c": (grad if beta == 1 else grad * beta) if needs.c else None,
    }


def _weight_gradient(ctx: Context, source: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    return _product_like(weight, as_matrix(grad).T, as_matrix(source), out_dtype=_weight_dtype(ctx))


def _layer_gradients(
    ctx: Context, needs: Needs, source: Tensor, weight: Tensor, grad: Tensor
) -> Gradients:
    narrow = grad.to(source.dtype)
    return {
        "input": Linear.op(narrow, weight.T) if needs.input else None,
        "weight": _weight_gradient(ctx, source, weight, narrow) if needs.weight else None,
        "bias": grad if needs.bias else None,
    }


def _linear_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    source, weight = ctx.saved_tensors
    gradients = _layer_gradients(ctx, needs, source, weight, grad)
    gradients["residual"] = grad if needs.residual else None
    return gradients


def _save_linear_act(
    ctx: Context, outputs: tuple, source: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple:
    ctx.set_materialize_grads(False)
    _out, preact = outputs
    return source, weight, bias, preact


def _linear_act_backward(
    ctx: Context, needs: Needs, grad_out: Tensor | None, grad_preact: Tensor | None
) -> Gradients:
    source, weight, bias, preact = ctx.saved_tensors
    if grad_out is not None:
        preact = Linear.op(source, weight, bias) if preact is None else preact
        through = ActivationBackward.op(grad_out, preact, ctx.options["activation"])
        grad_preact = through if grad_preact is None else through + grad_preact
    return {} if grad_preact is None else _layer_gradients(ctx, needs, source, weight, grad_preact)


def _save_linear_of_activation(
    ctx: Context, out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None, preact: Tensor
) -> tuple:
    return weight, preact


def _linear_of_activation_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    (weight, preact), activation = ctx.saved_tensors, ctx.options["activation"]
    parts = BackwardThroughActivation.op(grad, weight, preact, activation)
    return {
        "weight": _weight_gradient(ctx, parts[..., -1, :], weight, grad) if needs.weight else None,
        "bias": grad if needs.bias else None,
        "preact": parts[..., :2, :].flatten(-2) if activation in GATED else parts[..., 0, :],
    }


def _save_back_to_back(
    ctx: Context,
    out: Tensor,
    source: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
) -> tuple:
    return source, weight_in, weight_out, bias_in


def _back_to_back_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    """For a program that was exported without gradients. It computes the first layer again."""
    (source, weight_in, weight_out, bias_in), activation = (
        ctx.saved_tensors,
        ctx.options["activation"],
    )
    hidden, preact = LinearAct.op(source, weight_in, bias_in, activation=activation)
    of_preact = ActivationBackward.op(Linear.op(grad, weight_out.T), preact, activation)
    return {
        "input": Linear.op(of_preact, weight_in.T) if needs.input else None,
        "weight_in": _weight_gradient(ctx, source, weight_in, of_preact)
        if needs.weight_in
        else None,
        "weight_out": _weight_gradient(ctx, hidden, weight_out, grad) if needs.weight_out else None,
        "bias_in": of_preact if needs.bias_in else None,
        "bias_out": grad if needs.bias_out else None,
    }


def _save_grouped(
    ctx: Context, out: Tensor, a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None = None
) -> tuple:
    return a, b, offs


def _grouped_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    a, b, offs = ctx.saved_tensors
    grad, gradients = grad.to(a.dtype), {}
    if needs.a:
        gradients["a"] = (
            GroupedGemm.op(grad, b.mT, offs) if b.dim() == 3 else GroupedGemm.op(b, grad.mT, offs).T
        )
    if needs.b:
        flips = b.dim() == 3 and is_column_major(b)
        factors = (grad.T, a) if flips else (a.T, grad)
        grad_b = GroupedGemm.op(*factors, offs, out_dtype=_weight_dtype(ctx))
        gradients["b"] = grad_b.mT if flips else grad_b
    if needs.bias:
        ones = grad.new_ones(grad.shape[0], 8).T[:1]
        wide = torch.promote_types(grad.dtype, torch.float32)
        gradients["bias"] = GroupedGemm.op(ones, grad, offs, out_dtype=wide).squeeze(1)
    return gradients


def _list_backward(ctx: Context, needs: Needs, *grads: Tensor) -> Gradients:
    operands = ctx.saved_tensors
    a, b = operands[: len(grads)], operands[len(grads) :]
    narrow = [grad.to(a[0].dtype) for grad in grads]
    left, right = list(compress(narrow, needs.a)), [x.T for x in compress(b, needs.a)]
    left += [x.T for x in compress(a, needs.b)]
    right += compress(narrow, needs.b)
    products = iter(GemmList.op(left, right))
    return {
        "a": [next(products) if is_needed else None for is_needed in needs.a],
        "b": [next(products) if is_needed else None for is_needed in needs.b],
    }


register_gradient(Gemm, save_operands, _gemm_backward, is_pure=True)
register_gradient(Linear, save_operands, _linear_backward, is_pure=True)
register_gradient(LinearAct, _save_linear_act, _linear_act_backward, is_pure=True)
register_gradient(
    LinearOfActivation, _save_linear_of_activation, _linear_of_activation_backward, is_pure=True
)
register_gradient(BackToBack, _save_back_to_back, _back_to_back_backward)
register_gradient(GroupedGemm, _save_grouped, _grouped_backward)
register_gradient(GemmList, None, _list_backward)
register_mutation(GemmAccumulate)
register_no_gradient(ActivationBackward)
register_no_gradient(BackwardThroughActivation)
