"""AdamW, with the gradients' clipping inside its update."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch_internals import is_capturing, never_compiled
from ..ops.adamw.batch import Batch, Kinds
from ..ops.adamw.step import CountStep, SumSquares, Update, Work
from ..reference.adamw import Settings
from ..runtime.checks import refuse
from ._owners import is_distributed

_Shards = tuple[Any, tuple[bool, ...]] | None
"""Of DTensors: their mesh, and which of its dimensions divide them."""


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW(fused=True)`, with its state dict. It never waits for the GPU.

    Args:
        lr: a number, or a tensor of one element. A CUDA graph follows a tensor on its GPU.
        max_grad_norm: clips over all groups and shards, as `clip_grad_norm_` would before the
            step. The gradients themselves stay as they are.
        stochastic_rounding: of 16-bit weights and moments, so that small changes add up.
    """

    grad_norm: Tensor | None = None
    """With `max_grad_norm`: that of the last step's gradients, before clipping."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        if not (max_grad_norm is None or max_grad_norm >= 0):
            refuse("max_grad_norm", max_grad_norm, "None, or at least 0")
        # Under `fused`, GradScaler hands over its tensors, and loading keeps `step` on the device.
        super().__init__(params, lr, betas, eps, weight_decay, fused=True)
        self.max_grad_norm, self.stochastic_rounding = max_grad_norm, stochastic_rounding

    def __getstate__(self) -> dict[str, Any]:
        options = "max_grad_norm", "stochastic_rounding"
        return super().__getstate__() | {name: getattr(self, name) for name in options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch's unfused optimizers keep `step` on the host."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.update(fused=True, foreach=None)
            for weight in group["params"]:
                if kept := self.state.get(weight):
                    kept["step"] = kept["step"].to(weight.device, torch.float32)

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights that have a gradient. Under FSDP2, all ranks must call it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        works, key = [], 0
        for index, group in enumerate(self.param_groups):
            for shards, batch in _by_shards(self._batch(group)):
                for kind, part in self._kinds[index, shards].parts(batch):
                    settings = self._settings(group, kind.device)
                    works.append((shards, Work(part, kind.is_flat, key, settings)))
                    key += len(part.weights)
        tables, norm = [CountStep.run(work) for _, work in works], None
        if self.max_grad_norm is not None:
            squares = defaultdict(list)
            for (shards, work), table in zip(works, tables, strict=True):
                squares[shards, work.batch.weights[0].device].append(SumSquares.run(work, table))
            self.grad_norm = norm = _norm(squares)
        for (_, work), table in zip(works, tables, strict=True):
            Update.run(work, table, _on_device(norm, work.batch.weights[0].device))
        return loss

    @cached_property
    def _kinds(self) -> dict[tuple[int, _Shards], Kinds]:
        return defaultdict(Kinds)

    def _batch(self, group: dict[str, Any]) -> Batch:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = list(map(self.state.__getitem__, weights))
        if not all(states):
            states = [self.state[weight] or self._new_state(weight) for weight in weights]
        columns = (list(map(itemgetter(x), states)) for x in ("exp_avg", "exp_avg_sq", "step"))
        return Batch(weights, list(map(attrgetter("grad"), weights)), *columns)

    def _new_state(self, weight: Tensor) -> dict[str, Tensor]:
        if not weight.is_floating_point():
            refuse("the dtype of a weight", weight.dtype, "a real floating-point one")
        if weight.is_cuda and is_capturing():  # each replay would zero the state again
            refuse("a weight's first step", "in a CUDA graph", "taken before the capture")
        self.state[weight].update(
            step=torch.zeros((), dtype=torch.float32, device=weight.device),
            exp_avg=torch.zeros_like(weight),
            exp_avg_sq=torch.zeros_like(weight),
        )
        return self.state[weight]

    def _settings(self, group: dict[str, Any], device: torch.device) -> Settings:
        if group["amsgrad"]:
            refuse("amsgrad", True, "False, or the optimizer PyTorch's")
        lr, (beta1, beta2) = group["lr"], group["betas"]
        stays_on_device = isinstance(lr, Tensor) and not lr.is_cpu
        return Settings(
            _on_device(lr, device) if stays_on_device else float(lr),
            (float(beta1), float(beta2)),
            float(group["eps"]),
            float(group["weight_decay"]),
            group["maximize"],
            None if self.max_grad_norm is None else float(self.max_grad_norm),
            bool(self.stochastic_rounding),
            _on_device(getattr(self, "grad_scale", None), device),
            _on_device(getattr(self, "found_inf", None), device),
        )


def _on_device(scalar: Tensor | None, device: torch.device) -> Any:
    return None if scalar is None else scalar.to(device, torch.float32).reshape(())


def _by_shards(batch: Batch) -> list[tuple[_Shards, Batch]]:
    if not any(map(is_distributed, set(map(type, batch.weights)))):
        return [(None, batch)]
    alike = defaultdict(list)
    for row in zip(*batch, strict=True):
        shards, row = _local(row) if is_distributed(row[0]) else (None, row)
        alike[shards].append(row)
    return [
        (shards, Batch._make(map(list, zip(*rows, strict=True)))) for shards, rows in alike.items()
    ]


def _local(row: tuple) -> tuple[_Shards, tuple]:
    """This rank's part of a DTensor's weight, gradient and state."""
    weight, grad, *moments, step = row
    if grad.placements != weight.placements:
        grad = grad.redistribute(placements=weight.placements)
    torch.autograd.graph.increment_version(weight)  # its part has a version of its own
    divides = tuple(not placement.is_replicate() for placement in weight.placements)
    return (weight.device_mesh, divides), (*(x.to_local() for x in (weight, grad, *moments)), step)


def _norm(squares: dict[tuple[_Shards, torch.device], list[Tensor]]) -> Tensor:
    """Each rank gets the same bits. Without gradients it is 0, as `clip_grad_norm_` has it."""
    totals = []
    for (shards, _), parts in squares.items():
        total = (torch.cat(parts) if len(parts) > 1 else parts[0]).sum()
        totals.append(total if shards is None else _over_ranks(total, *shards))
    first, *others = totals or [torch.zeros(())]
    return sum((total.to(first.device) for total in others), first).sqrt()


def _over_ranks(total: Tensor, mesh: Any, divides: tuple[bool, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Partial() if is_divided else Replicate() for is_divided in divides]
    return DTensor.from_local(total, mesh, placements).full_tensor()
