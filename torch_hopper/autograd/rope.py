"""Gradients of rotary embeddings. Autocast leaves them alone."""

from typing import Any

from torch import Tensor

from ..ops.rope.rope import Rope, RopeBackward, SplitHeads, SplitHeadsBackward
from ..runtime.checks import refuse
from .registry import Context, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, _: Any) -> tuple:
    x, cos, sin, *weights = args[:5]
    for name, table in (("cos", cos), ("sin", sin)):
        if table.requires_grad:
            refuse(f"{name}.requires_grad", True, "False: it gets no gradient, so detach it")
    return None if weights[0] is weights[-1] is None else x, cos, sin, *weights


def _backward(op: Any, ctx: Context, *grads: Tensor) -> tuple:
    gradient, *weight_gradients = op(*grads, *ctx.saved_tensors, **ctx.options)
    return gradient, None, None, *weight_gradients


register_gradient(Rope, _save, lambda *args: _backward(RopeBackward.op, *args))
register_gradient(SplitHeads, _save, lambda *args: _backward(SplitHeadsBackward.op, *args))
register_no_gradient(RopeBackward)
register_no_gradient(SplitHeadsBackward)
