"""Gradients of the token mixers."""

from functools import partial

import torch
from torch import Tensor

from .._torch_internals import positional_names
from ..ops.mixers.convolution import CausalConv1d, CausalConv1dBackward
from ..ops.mixers.delta_rule import GatedDeltaRule, GatedDeltaRuleBackward, KeepingDeltaRule
from ..ops.mixers.gates import OutputGate, OutputGateBackward, Rates, RatesBackward
from ..ops.mixers.mamba2 import Mamba2Scan, Mamba2ScanBackward
from ..ops.mixers.projected_convolution import GatedConv1d, GatedConv1dBackward, PartsBackward
from ..runtime.op import Call
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _save(ctx: Context, outputs: tuple, *inputs: Tensor | None) -> tuple:
    ctx.set_materialize_grads(False)
    return inputs


def _save_prepared(ctx: Context, outputs: tuple, *inputs: Tensor | None) -> tuple:
    """The dispatcher leaves out the last inputs where they have their default."""
    return *(*_save(ctx, outputs, *inputs), None, None)[:7], outputs[2]


def _backward(
    call: type[Call],
    names: list[str],
    like_out: str,
    ctx: Context,
    needs: Needs,
    grad_out: Tensor | None,
    grad_state: Tensor | None,
    *_: None,
) -> Gradients:
    inputs = ctx.saved_tensors
    grad_out = torch.zeros_like(inputs[names.index(like_out)]) if grad_out is None else grad_out
    return dict(zip(names, call.op(grad_out, grad_state, *inputs, **ctx.options), strict=True))


def _gated_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    grads = GatedConv1dBackward.op(grad, *ctx.saved_tensors, **ctx.options)
    return dict(zip(("x", "weight", "bias"), grads, strict=True))


def _rates_backward(
    ctx: Context, needs: Needs, grad: Tensor | None, grad_rates: Tensor | None
) -> Gradients:
    x, *vectors = ctx.saved_tensors
    dtype = torch.promote_types(x.dtype, torch.float32)
    grad = torch.zeros_like(x, dtype=dtype) if grad is None else grad
    grads = RatesBackward.op(grad, grad_rates, x, *vectors, **ctx.options)
    return dict(zip(("x", "bias", "log_rate"), grads, strict=True))


def _output_gate_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    return dict(zip(("x", "gate"), OutputGateBackward.op(*ctx.saved_tensors, grad), strict=True))


register_gradient(GatedConv1d, None, _gated_backward)
register_gradient(Rates, _save, _rates_backward)
register_gradient(OutputGate, None, _output_gate_backward)
for _private in (GatedConv1dBackward, PartsBackward, RatesBackward, OutputGateBackward):
    register_no_gradient(_private)
for _forward, _call, _like_out in (
    (CausalConv1d, CausalConv1dBackward, "x"),
    (GatedDeltaRule, GatedDeltaRuleBackward, "v"),
    (Mamba2Scan, Mamba2ScanBackward, "x"),
):
    *_floats, _cu_seqlens = positional_names(_forward.op)
    _gradients = partial(_backward, _call, _floats, _like_out)
    register_gradient(_forward, _save, _gradients)
    if _forward is GatedDeltaRule:
        register_gradient(KeepingDeltaRule, _save_prepared, _gradients)
    register_no_gradient(_call)
