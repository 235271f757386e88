"""Runs a node's whole backward from one plan, without its views and the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from ..runtime import function_plans as plans
from ..runtime.accumulation import plan_with_accumulation
from ..runtime.op import Call
from ..runtime.plan_cache import CACHE
from ..runtime.recorder import Recorder
from .accumulation import run_backward


class _Unpacked:
    """A context with these saved tensors. A checkpoint lets them be unpacked only once."""

    def __init__(self, ctx: Any, saved: Sequence[Tensor | None]) -> None:
        self._ctx, self.saved_tensors = ctx, tuple(saved)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def planned(backward: Callable[..., tuple]) -> Callable[..., tuple]:
    """For a backward without side effects, whose context holds tensors only as saved ones."""

    def run(ctx: Any, *grads: Tensor | None) -> tuple:
        is_seen = torch.compiler.is_compiling() or internals.is_profiled() or internals.is_watched()
        if is_seen or torch.is_grad_enabled():
            return backward(ctx, *grads)
        given = *grads, *ctx.saved_tensors
        tensors = [tensor for tensor in given if tensor is not None]

        def on(values: Sequence[Tensor | None]) -> tuple:
            return backward(_Unpacked(ctx, values[len(grads) :]), *values[: len(grads)])

        def work(recorder: Recorder) -> tuple:
            inputs = iter(recorder.inputs)
            with recorder:
                return on([tensor if tensor is None else next(inputs) for tensor in given])

        def otherwise(key: tuple) -> tuple:
            is_due = Call.has_kernels_for(tensors[0].device) and CACHE.is_second_call(key)
            return (
                plans.record(key, tensors, work, plan_with_accumulation)
                if is_due and plans.can_record(tensors)
                else on(given)
            )

        if not (tensors and plans.are_plain(tensors) and internals.are_dense(grads)):
            return on(given)
        state = type(ctx), ctx.needs_input_grad, repr(vars(ctx)), tuple(map(type, given))
        key = state + plans.signature(tensors)
        return run_backward(ctx, (CACHE.plans.get(key), key), tensors, otherwise)

    return run
