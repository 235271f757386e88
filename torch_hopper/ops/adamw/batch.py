"""Weights with their gradients and their state, and which of them one launch can update."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import layout_guard
from ...runtime.checks import FLOATS, check_choice, check_tensor


class Batch(NamedTuple):
    """Each list has a tensor for each weight."""

    weights: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]

    def selected(self, places: list[int]) -> "Batch":
        if len(places) == len(self.weights):
            return self
        return Batch._make(list(map(tensors.__getitem__, places)) for tensors in self)


class Kind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    is_flat: bool
    """Whether a kernel can read each tensor as a plain array."""


class Kinds:
    """Sorts a batch. It keeps the result while all layouts stay, which spares most host time."""

    def __init__(self) -> None:
        self._places: dict[Kind, list[int]] = {}
        self._count = 0
        self._is_unchanged: Callable[..., bool] = lambda: True

    def parts(self, batch: Batch) -> list[tuple[Kind, Batch]]:
        if not (len(batch.weights) == self._count and self._is_unchanged(*chain(*batch))):
            places = defaultdict(list)
            for place, tensors in enumerate(zip(*batch, strict=True)):
                places[_kind_of(*tensors)].append(place)
            self._places, self._count = places, len(batch.weights)
            self._is_unchanged = layout_guard(*chain(*batch))
        return [(kind, batch.selected(places)) for kind, places in self._places.items()]


def _kind_of(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor
) -> Kind:
    """Flat tensors fill their memory in one order. A subclass that wraps tensors has no address."""
    dtype, device, others = weight.dtype, weight.device, (grad, exp_avg, exp_avg_sq)
    check_choice("the layout of a gradient", grad.layout, [torch.strided])
    for name, tensor in zip(("a gradient", "exp_avg", "exp_avg_sq"), others, strict=True):
        check_tensor(name, tensor, device, (*FLOATS, torch.float64), weight.shape)
    check_tensor("step", step, device, (torch.float32,))
    tensors = [weight, *others]
    if not weight.is_contiguous():
        order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
        tensors = [x.permute(order) for x in tensors]
    is_flat = dtype in FLOATS and all(
        x.dtype == dtype and x.is_contiguous() and (Tensor.data_ptr(x) or not x.numel())
        for x in tensors
    )
    return Kind(dtype, device, is_flat)
