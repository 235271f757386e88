"""Muon: momentum, orthogonalised by the Newton-Schulz iteration."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..functional.muon import newton_schulz
from ..ops.muon.newton_schulz import COEFFICIENTS
from ..ops.muon.passes import AdvanceMomentum, ApplyUpdate
from ..runtime.checks import check_choice, check_finite, refuse, refuse_shape
from ..specs.base import ceil_div
from ._owners import Local, is_distributed, owners_of

_BATCH_BYTES = 2**29
"""Of the bf16 updates that one rank orthogonalises at a time."""
_LR_RATIOS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_LR_RATIOS["original"] = _LR_RATIOS[None]


class _Stack(NamedTuple):
    """This rank's part of some matrices of one weight, each as [matrices, rows, columns]."""

    weight: Tensor
    grad: Tensor
    buffer: Tensor


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with its arguments and its state dict. It never waits for the GPU.

    Weights of one shape are orthogonalised together. A 3-D weight is a stack of matrices, such as
    one for each expert. Under FSDP2, each matrix is orthogonalised by one rank.

    Args:
        lr: a number, or a tensor of one element. A CUDA graph follows a tensor on its GPU.
        ns_coefficients: as `coefficients` of `newton_schulz`; likewise `eps` and `ns_steps`.
        adjust_lr_fn: scales a matrix's update by `sqrt(max(1, rows / columns))` (None or
            "original"), or by `0.2 * sqrt(max(rows, columns))` ("match_rms_adamw").
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _check(group)
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights that have a gradient. Under FSDP2, all ranks must call it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    alike[owners_of(weight), weight.device].append(self._stack(weight))
            for (owners, device), stacks in alike.items():
                lr = _on_device(group["lr"], device)
                most = max(_BATCH_BYTES // (2 * math.prod(owners.shape)), 1) * owners.ranks
                for batch in _batches(stacks, most):
                    _update(batch, owners, group, lr)
        return loss

    def _stack(self, weight: Any) -> _Stack:
        grad, state = weight.grad, self.state[weight]
        if grad.layout != torch.strided:
            refuse("the layout of a gradient", grad.layout, "torch.strided")
        if is_distributed(weight) and grad.placements != weight.placements:
            grad = grad.redistribute(placements=weight.placements)
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        # Loading a state dict gives a buffer its weight's dtype, which a gradient may not have.
        buffer = state["momentum_buffer"] = state["momentum_buffer"].to(grad.dtype)
        local = (x.to_local() if is_distributed(x) else x for x in (weight, grad, buffer))
        return _Stack(*(x if x.dim() == 3 else x.unsqueeze(0) for x in local))


def _check(group: dict[str, Any]) -> None:
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        refuse_shape("lr", group["lr"], "of one element")
    for name in ("lr", "weight_decay", "momentum"):
        check_finite(name, float(group[name]), at_least=0)
    check_choice("adjust_lr_fn", group["adjust_lr_fn"], _LR_RATIOS)
    _orthogonalise(torch.empty(0, 1, 1, device="meta"), group)
    for weight in group["params"]:
        if weight.dim() not in (2, 3):
            refuse_shape("a weight of Muon", weight, "[rows, columns] or [experts, rows, columns]")
        if not weight.is_floating_point():
            refuse("the dtype of a weight", weight.dtype, "a real floating-point one")


def _on_device(lr: float | Tensor, device: torch.device) -> Tensor:
    """A copy from the host would wait for the GPU, and a fill does not."""
    if isinstance(lr, Tensor) and not lr.is_cpu:
        return lr.to(device, torch.float32).reshape(())
    return torch.full((), float(lr), dtype=torch.float32, device=device)


def _batches(stacks: list[_Stack], most: int) -> Iterator[list[_Stack]]:
    """Of about equal size, and at most `most` matrices. A stack may span several batches."""
    total = sum(len(stack.weight) for stack in stacks)
    size = room = ceil_div(total, ceil_div(total, most) or 1)
    batch: list[_Stack] = []
    for stack in stacks:
        while len(stack.weight) > room:
            if room:
                batch.append(_Stack(*(x[:room] for x in stack)))
                stack = _Stack(*(x[room:] for x in stack))
            yield batch
            batch, room = [], size
        batch.append(stack)
        room -= len(stack.weight)
    yield batch


def _orthogonalise(updates: Tensor, group: dict[str, Any]) -> Tensor:
    coefficients, steps, eps = group["ns_coefficients"], group["ns_steps"], group["eps"]
    return newton_schulz(updates, coefficients=coefficients, steps=steps, eps=eps)


def _update(batch: list[_Stack], owners: Local, group: dict[str, Any], lr: Tensor) -> None:
    counts, like = [len(stack.weight) for stack in batch], batch[0].weight
    updates = like.new_empty((sum(counts), *like.shape[1:]), dtype=torch.bfloat16)
    for stack, update in zip(batch, updates.split(counts), strict=True):
        AdvanceMomentum.op(stack.buffer, update, stack.grad, group["momentum"], group["nesterov"])
    updates = owners.apply(partial(_orthogonalise, group=group), updates)
    ratio = _LR_RATIOS[group["adjust_lr_fn"]](*owners.shape)
    for stack, update in zip(batch, updates.split(counts), strict=True):
        ApplyUpdate.op(stack.weight, update, lr, group["weight_decay"], ratio)
