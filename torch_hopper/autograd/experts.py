"""Gradients of `moe`."""

from operator import attrgetter

from torch import Tensor

from ..ops.experts.private import Moe, MoeBackward
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient

_TENSORS = (
    *("input", "weight_in", "weight_out", "expert_indices", "expert_weights"),
    *("bias_in", "bias_out"),
)
_of_tensors = attrgetter(*_TENSORS)


def _save(ctx: Context, outputs: tuple, *args: Tensor) -> tuple:
    (*tensors, _saves), (_out, routing, preact, *transposes) = args, outputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[t for t in (routing, preact, *transposes) if t is not None])
    return preact, routing, *tensors, *transposes


def _backward(ctx: Context, needs: Needs, grad: Tensor | None, *_: Tensor | None) -> Gradients:
    if grad is None:
        return {}
    preact, routing, *saved = ctx.saved_tensors
    if preact is None:
        raise RuntimeError("torch_hopper: this moe was traced without gradients, and saved nothing")
    tensors, transposes = saved[: len(_TENSORS)], saved[len(_TENSORS) :]
    flags = list(map(int, _of_tensors(needs)))
    gradients = MoeBackward.op(*tensors, routing, preact, *transposes, grad, flags, **ctx.options)
    return dict(zip(_TENSORS, gradients, strict=True))


register_gradient(Moe, _save, _backward)
register_no_gradient(MoeBackward)
