"""Gradients through quantised weights, which are frozen. The backward widens them again."""

from typing import Any

from torch import Tensor

from ..ops.gemm.linear import Linear
from ..ops.quantized.quantized import Dequantize, QuantizedLinear
from .registry import Context, Gradients, Needs, register_gradient


def _freeze(ctx: Context, out: Tensor, data: Tensor, scale: Tensor) -> tuple:
    ctx.mark_non_differentiable(out)
    return ()


def _save(
    ctx: Context, out: Tensor, source: Tensor, data: Tensor, scale: Tensor, *addends: Any
) -> tuple:
    return data, scale


def _backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    gradients = {name: grad for name in ("bias", "residual") if getattr(needs, name)}
    if needs.input:
        weight = Dequantize.op(*ctx.saved_tensors, out_dtype=grad.dtype, **ctx.options)
        gradients["input"] = Linear.op(grad, weight.T)
    return gradients


register_gradient(Dequantize, _freeze, lambda *_: {})
register_gradient(QuantizedLinear, _save, _backward, is_pure=True)
