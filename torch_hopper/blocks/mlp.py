"""MLPs, with a gate and without."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.gemm.fp8_mlp import fp8_mlp
from ..reference.gemm import activate
from ..specs.gemm.parts import GATED
from . import linear
from .linear import AnyLinear, Linear

_ops = torch.ops.hopper


class Mlp(NamedTuple):
    inner: tuple[AnyLinear, ...]
    """One layer. A gate and its other half may also be two."""
    outer: AnyLinear
    activation: str


def feed_forward(mlp: Mlp, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """For an `x` that has a `gemm_dtype`."""
    inner: Any
    outer: Any
    inner, outer, activation = mlp
    if not linear.fit_one_op([*inner, outer]):
        if all(isinstance(layer, Linear) and not linear.is_quantized(layer) for layer in inner):
            x = linear.narrowed(x)
        halves = [linear.apply(layer, x) for layer in inner]
        if len(halves) == 1:
            return linear.apply(outer, activate(activation, halves[0]), residual)
        return linear.apply(outer, activate(GATED[activation], halves[0]) * halves[1], residual)
    dtype, x = x.dtype, linear.input_of(outer, x)
    if x.dtype != dtype and linear.is_quantized(outer):
        return linear.added(residual, feed_forward(mlp, x).to(dtype))
    if not linear.can_add(residual, x):
        return linear.added(residual, feed_forward(mlp, x))
    if recipe := linear.fp8_recipe(x, inner, [outer]):
        (gate, *others), bias = linear.joined_parameters(inner)
        tensors = gate, outer.weight, bias, outer.bias
        return fp8_mlp(x, *tensors, activation, recipe, others[0] if others else None, residual)
    arguments, options = linear.op_arguments([*[*inner, None][:2], outer], x)
    op = _ops._quantized_gated_mlp if "format" in options else _ops._gated_mlp
    return op.default(x, residual, activation, torch.is_grad_enabled(), *arguments, **options)[0]
