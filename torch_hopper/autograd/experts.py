"""Gradients and autocast of `moe`."""

from typing import Any

import torch
from torch import Tensor

from ..ops.experts import moe as _public  # noqa: F401  (defines its op)
from ..ops.experts.private import Moe, MoeBackward
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_no_gradient


def _save(ctx: Context, args: tuple, outputs: Any) -> tuple:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(saved for saved in outputs[1:] if saved is not None))
    return *args[:-1], *outputs[1:]


def _backward(ctx: Context, grad: Tensor | None, *_: Tensor | None) -> tuple:
    if grad is None:
        return ()
    saved = ctx.saved_tensors
    if saved[8] is None:
        raise RuntimeError("torch_hopper: this moe was traced without gradients, and saved nothing")
    return MoeBackward.op(*saved, grad, list(map(int, needs_of(ctx)[:7])), **ctx.options)


register_gradient(Moe, _save, _backward)
register_no_gradient(MoeBackward)
register_autocast(torch.ops.hopper.moe.default, cast=(0, 1, 2))
