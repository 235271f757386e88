"""Runs a function of many ops as one autograd node, with one launch plan each way.

The first call of a signature runs the function under a recorder, and keeps its autograd graph as a
template that holds no tensor. The first backward runs that template, also under a recorder. So the
node computes just what the ops would, and saves the same tensors in the same order: a checkpoint
may take one way in its forward, and the other in its recomputation.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from .. import _torch_internals as internals
from ..runtime import function_plans as plans
from ..runtime.accumulation import plan_with_accumulation
from ..runtime.kept_weights import plan_with_kept_weights
from ..runtime.plan_cache import CACHE, run_planned
from ..runtime.recorder import Recorder
from ..runtime.recording import Recording
from ..runtime.unstored_norms import without_stored_norms
from .accumulation import run_backward
from .registry import Context, WithoutGradient

Function = Callable[..., tuple[Tensor, ...]]
"""Takes its settings and its tensors. Beside those, only autocast and the gradient mode may affect
it. It has no side effect but random draws, and its ops keep tensors only by `save_for_backward`."""
_requires_grad = attrgetter("requires_grad")


class _Sources(torch.autograd.Function):
    """Gives a template its inputs. Leaves would keep their tensors alive."""

    @staticmethod
    def forward(ctx: Context, _: Tensor, tensors: list[Tensor]) -> tuple:
        return tuple([tensor.detach() for tensor in tensors])


class _Template:
    """The function's autograd graph, in which each saved tensor is a number."""

    def __init__(self) -> None:
        self._saved: Sequence[Tensor] = ()

    def forward(self, function: Callable, needs: Sequence[bool], recorder: Recorder) -> tuple:
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            saved.append(tensor)
            return len(saved) - 1

        inputs, self._places = recorder.inputs, [at for at, is_in in enumerate(needs) if is_in]
        with torch.enable_grad():
            root = torch.empty(0, device="cpu", requires_grad=True)
            sources = _Sources.apply(root, [inputs[at] for at in self._places])
            for place, source in zip(self._places, sources, strict=True):
                inputs[place] = source
            try:
                with saved_tensors_hooks(pack, self._unpack), recorder:
                    outputs = function(*inputs)
                kept = tuple(saved)
            finally:
                saved.clear()  # the graph holds `pack`
        self._count, self._sources = len(inputs), list(map(get_gradient_edge, sources))
        self.constants = [at for at, out in enumerate(outputs) if not out.requires_grad]
        self._ends = {at: get_gradient_edge(y) for at, y in enumerate(outputs) if y.requires_grad}
        self.outputs = len(outputs)
        return outputs, kept, self

    def _unpack(self, index: int) -> Tensor:
        return self._saved[index]

    def backward(self, tensors: Sequence[Tensor]) -> tuple:
        """Takes the outputs' gradients and then the saved tensors. It serves any call's."""
        self._saved = tensors[self.outputs :]
        try:
            found = torch.autograd.grad(
                *(list(self._ends.values()), self._sources, [tensors[at] for at in self._ends]),
                retain_graph=True,
                allow_unused=True,
            )
        finally:
            self._saved = ()
        return tuple(map(dict(zip(self._places, found, strict=True)).get, range(self._count)))

    def recorded_backward(self, recorder: Recorder) -> tuple:
        with recorder:
            gradients = self.backward(recorder.inputs)
        if recorder.has_met_strangers:
            raise RuntimeError("torch_hopper: a block's backward read a tensor that was not saved")
        return gradients


def _forward_plan(recording: Recording, is_aligned: bool) -> Any:
    return plan_with_kept_weights(without_stored_norms(recording), is_aligned)


def _forward(ctx: Context, call: tuple[Any, tuple], *tensors: Tensor) -> tuple:
    def record(key: tuple) -> Any:
        function, settings, _ = key[0]
        needs = list(map(_requires_grad, tensors))
        work = partial(_Template().forward, partial(function, settings), needs)
        return plans.record(key, tensors, work, _forward_plan)

    outputs, ctx.to_save, template = run_planned(*call, tensors, record)
    ctx.template = template
    if any(map(internals.is_view, outputs)):  # autograd would refuse a later write to one
        outputs = tuple([out.detach() for out in outputs])
    if template.constants:
        ctx.mark_non_differentiable(*[outputs[at] for at in template.constants])
    return outputs


def _backward(ctx: Context, *grads: Tensor) -> tuple:
    template, tensors = ctx.template, (*grads, *ctx.saved_tensors)
    if torch.is_grad_enabled():
        compute = partial(template.backward, tensors)
        return None, *WithoutGradient.apply("the backward of a fused block", compute, *tensors)
    is_usual = not internals.is_watched() and internals.are_dense(grads)
    if not (found := is_usual and plans.find((template,), tensors)):
        return None, *template.backward(tensors)

    def record(key: tuple) -> Any:
        if plans.can_record(tensors) and not CACHE.is_opaque(key):
            return plans.record(key, tensors, template.recorded_backward, plan_with_accumulation)
        return template.backward(tensors)

    return None, *run_backward(ctx, found, tensors, record, skipped=1)


_apply = internals.bare_apply("HopperBlock", _forward, _backward, apply=_backward)


def run_as_one_node(
    function: Function, settings: Hashable, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`function(settings, *tensors)`. Whatever watches, traces or transforms ops gets its ops."""
    if torch.compiler.is_compiling() or internals.is_watched():
        return function(settings, *tensors)
    found = plans.find((function, settings, torch.is_grad_enabled()), tensors)
    if not (found and (found[0] or (plans.can_record(tensors) and not CACHE.is_opaque(found[1])))):
        return function(settings, *tensors)
    if torch.is_grad_enabled() and internals.any_requires_grad(*tensors):
        return _apply(found, *tensors)

    def work(recorder: Recorder) -> tuple:
        with recorder:
            return function(settings, *recorder.inputs)

    return run_planned(*found, tensors, lambda key: plans.record(key, tensors, work))
