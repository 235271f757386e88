"""Gradients of the gated delta rule."""

import torch
from torch import Tensor

from ..ops.mixers.delta_rule import GatedDeltaRule, GatedDeltaRuleBackward
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _save(ctx: Context, outputs: tuple, *inputs: Tensor | None) -> tuple:
    ctx.set_materialize_grads(False)
    return inputs


def _backward(
    ctx: Context, needs: Needs, grad_out: Tensor | None, grad_state: Tensor | None
) -> Gradients:
    inputs = ctx.saved_tensors
    grad_out = torch.zeros_like(inputs[2]) if grad_out is None else grad_out
    grads = GatedDeltaRuleBackward.op(grad_out, grad_state, *inputs, **ctx.options)
    return dict(zip(("q", "k", "v", "g", "beta", "state"), grads, strict=True))


register_gradient(GatedDeltaRule, _save, _backward)
register_no_gradient(GatedDeltaRuleBackward)
