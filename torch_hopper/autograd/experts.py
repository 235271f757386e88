"""Gradients of `moe`."""

from functools import cache, partial
from typing import Any

from torch import Tensor

from .._torch_internals import positional_names
from ..ops.experts.private import Moe, MoeBackward
from ..ops.experts.quantized import QuantizedMoe, QuantizedMoeBackward
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient

*_TENSORS, _ = positional_names(Moe.op)
_PREACT, _GRAD = map(positional_names(MoeBackward.op).index, ("preact", "grad_out"))


def _save(ctx: Context, outputs: tuple, *args: Tensor) -> tuple:
    source, weight_in, weight_out, indices, weights, bias_in, bias_out, _saves, *scales = args
    _out, *kept = outputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in kept if tensor is not None])
    return source, weight_in, weight_out, indices, weights, bias_in, bias_out, *kept, *scales


def _backward(op: Any, ctx: Context, needs: Needs, grad: Tensor | None, *_: Any) -> Gradients:
    if grad is None:
        return {}
    saved = ctx.saved_tensors
    if saved[_PREACT] is None:
        raise RuntimeError("torch_hopper: this moe was traced without gradients, and saved nothing")
    gradients = op(*saved[:_GRAD], grad, _flags(needs), *saved[_GRAD:], **ctx.options)
    return dict(zip(_TENSORS, gradients))  # noqa: B905  (a keyword costs host time)


@cache
def _flags(needs: Needs) -> list[int]:
    return [int(getattr(needs, name)) for name in _TENSORS]


for _call, _backward_call in ((Moe, MoeBackward), (QuantizedMoe, QuantizedMoeBackward)):
    register_gradient(_call, _save, partial(_backward, _backward_call.op))
    register_no_gradient(_backward_call)
