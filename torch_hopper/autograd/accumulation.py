"""Adds a weight's gradient to its `.grad` inside the GEMM that computes it, or in one pass.

That is done only where nothing but `AccumulateGrad` would have seen the gradient. That node still
runs, on a sparse zero, which costs no kernel. So `.grad` stays the same tensor, the engine orders
the streams, and DDP, FSDP2 and the hooks that follow accumulation find what they always do.
"""

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import only_accumulates
from ..runtime.accumulation import Summand
from ..runtime.plan import Misfit
from ..runtime.plan_cache import CACHE, run_planned


def _dense_gradient(node: Any) -> Tensor | None:
    """The `.grad` of the leaf whose node this is."""
    weight = getattr(node, "variable", None)
    grad = None if weight is None else weight.grad
    is_dense = type(grad) is Tensor and grad.layout == torch.strided and not grad.is_neg()
    return grad if is_dense else None


def add_to_gradient(node: Any, dtype: torch.dtype, add: Callable[[Tensor], Any]) -> Tensor | None:
    """Calls `add` on a leaf's `.grad`, and gives what its node must get. None if it may not."""
    grad = _dense_gradient(node)
    if grad is None or not (
        grad.dtype == dtype and grad.is_contiguous() and only_accumulates(node)
    ):
        return None
    add(grad)
    return grad.new_zeros(grad.shape, layout=torch.sparse_coo)


def _target(summand: Summand, nodes: dict[int, Any]) -> Tensor | None:
    """The first of its weights' `.grad`, if they all lie in memory as its results would."""
    grads: list[Tensor] = []
    for place, view in summand.views.items():
        if (grad := _dense_gradient(nodes.get(place))) is None:
            return None
        grads.append(grad)
        has_layout = (grad.shape, grad.stride(), grad.dtype) == view.layout
        if not (has_layout and grad.data_ptr() == grads[0].data_ptr() + view.offset):
            return None
    return grads[0] if all(only_accumulates(nodes[place]) for place in summand.views) else None


def _accumulate(ctx: Any, plan: Any, tensors: Sequence[Tensor], skipped: int) -> tuple | None:
    """None if no gradient can be added, and then nothing has run."""
    if plan is None or (accumulation := plan.accumulation) is None:
        return None
    places = compress(count(-skipped), ctx.needs_input_grad)
    nodes = dict(zip(places, filter(None, (x for x, _ in ctx.next_functions)), strict=True))
    targets = enumerate(_target(summand, nodes) for summand in accumulation.summands)
    if not (chosen := {index: target for index, target in targets if target is not None}):
        return None
    try:
        plan = accumulation.plan(tuple(chosen), len(tensors))
        gradients = list(plan([*tensors, *chosen.values()]))
    except Misfit:
        return None
    for index, target in chosen.items():
        for place, view in accumulation.summands[index].views.items():
            gradients[place] = target.new_zeros(view.layout.shape, layout=torch.sparse_coo)
    return tuple(gradients)


def run_backward(
    ctx: Any,
    found: tuple[Any, tuple],
    tensors: Sequence[Tensor],
    otherwise: Callable[[tuple], tuple],
    skipped: int = 0,
) -> tuple:
    """`run_planned`, for the plan and the key in `found`.

    The plan gives a gradient for each of the node's inputs but the first `skipped`.
    """
    plan, key = found
    if plan is not None:
        return _accumulate(ctx, plan, tensors, skipped) or run_planned(
            plan, key, tensors, otherwise
        )
    # The first call runs twice if it can add, so that it rounds as all later ones do.
    gradients = run_planned(None, key, tensors, otherwise)
    return _accumulate(ctx, CACHE.plans.get(key), tensors, skipped) or gradients
