"""Gradients of `moe`."""

from functools import cache

from torch import Tensor

from .._torch_internals import positional_names
from ..ops.experts.private import Moe, MoeBackward
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient

*_TENSORS, _ = positional_names(Moe.op)
_PREACT = positional_names(MoeBackward.op).index("preact")


def _save(ctx: Context, outputs: tuple, *args: Tensor) -> tuple:
    source, weight_in, weight_out, indices, weights, bias_in, bias_out, _saves = args
    _out, *kept = outputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in kept if tensor is not None])
    return source, weight_in, weight_out, indices, weights, bias_in, bias_out, *kept


def _backward(ctx: Context, needs: Needs, grad: Tensor | None, *_: Tensor | None) -> Gradients:
    if grad is None:
        return {}
    saved = ctx.saved_tensors
    if saved[_PREACT] is None:
        raise RuntimeError("torch_hopper: this moe was traced without gradients, and saved nothing")
    gradients = MoeBackward.op(*saved, grad, _flags(needs), **ctx.options)
    return dict(zip(_TENSORS, gradients))  # noqa: B905  (a keyword costs host time)


@cache
def _flags(needs: Needs) -> list[int]:
    return [int(getattr(needs, name)) for name in _TENSORS]


register_gradient(Moe, _save, _backward)
register_no_gradient(MoeBackward)
