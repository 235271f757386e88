"""Puts late logits into the autograd graph, between the head's inputs and the loss.

    hidden, weight, bias --+-- logits -------+-- loss
                           +-- fused loss ---+

The loss's gradient goes through the fused loss, and the logits get none. If something watches their
gradient, as a hook does, it goes through them instead, as in the plain model.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import backward_keeps_graph, bare_apply, will_run
from .late_logits import LateLogits
from .logit_formula import Formula, Snapshot, unavailable


class _Record:
    """What both nodes know of the logits, which the graph may outlive."""

    def __init__(self, formula: Formula, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        # Saved tensors would be copied by the hooks that offload activations, the weight too.
        self.snapshot, self.shape, self.dtype = Snapshot(formula), shape, dtype
        self.feeds_loss = self._was_watched = False

    def new_tensor(self, device: torch.device) -> LateLogits:
        logits = LateLogits.of(self._values, self.shape, self.dtype, device)
        logits.on_watched, self._logits = self.watch, weakref.ref(logits)
        return logits

    def _values(self) -> Tensor:
        return self.snapshot.values(self.dtype).reshape(self.shape)

    def watch(self) -> None:
        if not self.feeds_loss:
            raise unavailable("this model's loss sends no gradient through those that it returns")
        self._was_watched = True

    def is_watched(self) -> bool:
        logits = self._logits()  # `backward(inputs=...)` retains a gradient without telling us
        return self._was_watched or (logits is not None and logits.retains_grad)


def _logits_forward(ctx: Any, record: _Record, hidden: Tensor, *parameters: Any) -> Tensor:
    ctx.record = record
    ctx.set_materialize_grads(False)
    return record.new_tensor(hidden.device)


def _logits_backward(ctx: Any, grad: Tensor | None) -> tuple:
    snapshot, needs = ctx.record.snapshot, ctx.needs_input_grad[1:]
    gradients = (None,) * 3 if grad is None else snapshot.formula().gradients(grad, needs)
    if not backward_keeps_graph():
        snapshot.release()
    return None, *gradients


def _watching(method: str) -> Callable:
    """A hook on the logits' node sees their gradient too."""

    def register(node: Any, hook: Callable) -> Any:
        node.record.watch()
        return getattr(super(type(node), node), method)(hook)

    return register


def _loss_forward(
    ctx: Any, fused: Tensor, logits: Tensor, target: Tensor, record: _Record, plain: Callable
) -> Tensor:
    ctx.record, ctx.plain = record, plain
    ctx.save_for_backward(target)
    ctx.set_materialize_grads(False)
    return fused.detach()


def _loss_backward(ctx: Any, grad: Tensor | None) -> tuple:
    record, is_differentiable = ctx.record, torch.is_grad_enabled()
    # A backward that gets here and skips the fused loss can only want the logits' gradient.
    if grad is None or (will_run(ctx.next_functions[0][0]) and not record.is_watched()):
        return grad, None, None, None, None
    with torch.enable_grad():  # computed anew, since the caller may have edited its values
        logits = record.snapshot.formula().values(record.dtype).reshape(record.shape)
        loss = ctx.plain(logits, *ctx.saved_tensors)
    (of_logits,) = torch.autograd.grad(loss, logits, grad, create_graph=is_differentiable)
    return None, of_logits, None, None, None


_NODE_HOOKS = {name: _watching(name) for name in ("register_hook", "register_prehook")}
_apply_logits = bare_apply("HopperLogits", _logits_forward, _logits_backward, **_NODE_HOOKS)
_apply_loss = bare_apply("HopperLossOfLogits", _loss_forward, _loss_backward)


def late_logits(formula: Formula, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _apply_logits(_Record(formula, shape, dtype), *formula[:3])


def late_logits_and_loss(
    formula: Formula,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    fused: Tensor,
    target: Tensor,
    plain: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The loss is `fused`, which must equal `plain(logits, target)`."""
    record = _Record(formula, shape, dtype)
    record.feeds_loss = True
    logits = _apply_logits(record, *formula[:3])
    return logits, _apply_loss(fused, logits, target, record, plain)
