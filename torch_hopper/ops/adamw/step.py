"""The passes of a step over a batch.

They are no ops. On hundreds of tensors, the dispatcher and a plan's signature would take more host
time than all the rest.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference import adamw as reference
from ...reference.adamw import Settings
from ...runtime.launching import address, dtype_name, launch
from ...runtime.op import Call
from ...specs.adamw import kernels as specs
from .batch import Batch


class Work(NamedTuple):
    batch: Batch
    is_flat: bool
    """If not, PyTorch's elementwise ops do the work."""
    first_key: int
    """Of the random numbers, which differ from weight to weight."""
    settings: Settings


class Table(NamedTuple):
    """The default serves the reference, and a recording of which kernels would run."""

    entries: Tensor | None = None
    weights: int = 0
    tiles: int = 1

    def described(self) -> specs.Table:
        return specs.Table(address(self.entries), self.weights, self.tiles)


class _Pass(Call):
    def __init__(self, work: Work, table: Table | None = None, grad_norm: Tensor | None = None):
        self.batch, _, self.first_key, self.settings = work
        self.table, self.grad_norm, self.like = table or Table(), grad_norm, work.batch.weights[0]
        self.device = self.like.device

    @classmethod
    def run(cls, work: Work, *more: Any) -> Any:
        if not work.is_flat:
            return cls(work, *more).reference()
        return (cls.on_cuda if work.batch.weights[0].is_cuda else cls.on_other_devices)(work, *more)

    @classmethod
    def run_kernels(cls, args: tuple, options: dict[str, Any]) -> Any:  # type: ignore[override]
        call = cls(*args)
        if not cls.has_kernels_for(call.device):
            return cls.run_reference(args, options)
        with torch.cuda.device_of(call.like):
            return call.launch()


class CountStep(_Pass):
    """It comes first, and gives the table that the other passes take."""

    def allocate(self) -> Table:
        return Table()

    def reference(self) -> Table:
        found_inf = self.settings.found_inf
        for step in self.batch.steps:
            step.add_(1 if found_inf is None else found_inf == 0)
        return Table()

    def launch(self) -> Table:
        batch, most = self.batch, specs.ENTRIES_PER_LAUNCH
        sizes, (log_beta1, log_beta2) = list(map(Tensor.numel, batch[0])), self.settings.log_betas
        *first_tiles, tiles = accumulate([-(-size // specs.TILE) for size in sizes], initial=0)
        columns = [*(list(map(Tensor.data_ptr, tensors)) for tensors in batch), sizes, first_tiles]
        names, padding = (*Batch._fields, "sizes", "first_tiles"), [0] * (-len(sizes) % most)
        padded = {name: (*x, *padding) for name, x in zip(names, columns, strict=True)}
        entries = self.like.new_empty(len(sizes), specs.ENTRY_BYTES, dtype=torch.uint8)
        for first in range(0, len(sizes), most):
            spec = specs.AdamWTable(
                entries=address(entries) + first * specs.ENTRY_BYTES,
                count=min(len(sizes) - first, most),
                first_key=self.first_key + first,
                log_beta1=log_beta1,
                log_beta2=log_beta2,
                found_inf=address(self.settings.found_inf),
                **{name: column[first : first + most] for name, column in padded.items()},  # type: ignore[arg-type]
            )
            launch(spec, self.device)
        return Table(entries, len(sizes), tiles)


class SumSquares(_Pass):
    """Gives a vector that adds up to the squared norm of the unscaled gradients."""

    def allocate(self) -> Tensor:
        return self.like.new_empty(self.table.tiles, dtype=torch.float32)

    def reference(self) -> Tensor:
        grads = (reference.unscaled(grad, self.settings) for grad in self.batch.grads)
        return torch.stack([grad.square().sum() for grad in grads])

    def launch(self) -> Tensor:
        sums = self.allocate()
        spec = specs.AdamWSquares(
            dtype_name(self.like.dtype),
            table=self.table.described(),
            grad_scale=address(self.settings.grad_scale),
            sums=address(sums),
        )
        if self.table.tiles:
            launch(spec, self.device)
        return sums


class Update(_Pass):
    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        for key, tensors in enumerate(zip(*self.batch, strict=True), self.first_key):
            reference.update(tensors, key, self.settings, self.grad_norm)

    def launch(self) -> None:
        settings, lr = self.settings, self.settings.lr
        spec = specs.AdamWUpdate(
            dtype_name(self.like.dtype),
            stochastic=settings.stochastic_rounding and self.like.itemsize == 2,
            table=self.table.described(),
            grad_scale=address(settings.grad_scale),
            found_inf=address(settings.found_inf),
            grad_norm=address(self.grad_norm),
            max_grad_norm=math.inf if settings.max_grad_norm is None else settings.max_grad_norm,
            sign=-1.0 if settings.maximize else 1.0,
            lr=0.0 if isinstance(lr, Tensor) else lr,
            lr_on_device=address(lr) if isinstance(lr, Tensor) else 0,
            rate1=1 - settings.betas[0],
            rate2=1 - settings.betas[1],
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )
        if self.table.tiles:
            launch(spec, self.device)
        torch.autograd.graph.increment_version(self.batch.weights)
