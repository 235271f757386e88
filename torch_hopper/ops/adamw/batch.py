"""Weights that one launch updates, and the layouts that its kernels take."""

from itertools import compress
from operator import attrgetter, eq
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import FLOATS, check_tensor

_FACTS = Tensor.numel, Tensor.get_device, Tensor.is_contiguous, attrgetter("dtype")


class Batch(NamedTuple):
    """Its weights have one dtype and one device. Each list has a tensor for each."""

    weights: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]

    def parts(self) -> list[tuple["Batch", bool]]:
        """With whether a kernel can read each of their tensors as a plain array."""
        if self._is_usual():
            return [(self, True)]
        is_flat = [_is_flat(*tensors) for tensors in zip(*self, strict=True)]
        return [
            (Batch._make(list(compress(x, (flat == kind for flat in is_flat))) for x in self), kind)
            for kind in (True, False)
            if kind in is_flat
        ]

    def _is_usual(self) -> bool:
        """Column by column, as a loop over the weights would take twice the host time."""
        weights, steps = self.weights, self.steps
        for fact in _FACTS:
            expected = list(map(fact, weights))
            if any(list(map(fact, tensors)) != expected for tensors in self[1:4]):
                return False
        return (
            weights[0].dtype in FLOATS
            and all(map(Tensor.is_contiguous, weights))
            and all(map(Tensor.data_ptr, weights))
            and all(map(Tensor.data_ptr, self.grads))
            and all(map(eq, map(Tensor.get_device, steps), map(Tensor.get_device, weights)))
            and {step.dtype for step in steps} == {torch.float32}
        )


def _is_flat(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor
) -> bool:
    """Whether all fill their memory in one order. A subclass that wraps tensors has no address."""
    device, others = weight.device, (grad, exp_avg, exp_avg_sq)
    for name, tensor in zip(("a gradient", "exp_avg", "exp_avg_sq"), others, strict=True):
        check_tensor(name, tensor, device, (*FLOATS, torch.float64), weight.shape)
    check_tensor("step", step, device, (torch.float32,))
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return weight.dtype in FLOATS and all(
        x.dtype == weight.dtype
        and (Tensor.data_ptr(x) or not x.numel())
        and x.permute(order).is_contiguous()
        for x in (weight, *others)
    )
