"""One measurement: our op and its peers on the same inputs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from timing import ROUNDS, compare

Calls = list[Callable[[], torch.Tensor]]
"""One call for each set of inputs. Several sets keep them out of the L2."""
CEILINGS = ("copy", "add", "limit")
"""Contenders that only move the same bytes, or only do as many FLOPs. They are not peers."""


class Contest(NamedTuple):
    group: str
    case: str
    work: float
    """FLOPs, or bytes where memory is the limit."""
    peers: dict[str, Calls]
    ours: Calls
    tolerance: float | None = 2e-2
    """For the relative difference between results. None where they are random."""
    during: Callable = nullcontext
    """What goes on while they are timed."""

    def measure(self, rounds: int = ROUNDS) -> dict[str, float]:
        """Rates in tera-units a second. `ratio` is ours over the best peer's, or the ceiling's."""
        rivals = [name for name in self.peers if name not in CEILINGS]
        for name in rivals if self.tolerance else ():
            ours, theirs = self.ours[0]().float(), self.peers[name][0]().float()
            error = (ours - theirs).norm() / theirs.norm()
            assert error < self.tolerance, f"{self.case}: {name} differs by {error}"
        times = compare({**self.peers, "hopper": self.ours}, self.during, rounds)
        rates = {name: self.work / ms / 1e9 for name, ms in times.items()}
        ratios = {"ratio": rates["hopper"] / max(rates[name] for name in rivals or self.peers)}
        if "limit" in rates:
            ratios["of_limit"] = rates["hopper"] / rates["limit"]
        return rates | ratios


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def backward_of(
    function: Callable, inputs: list, *grads: torch.Tensor
) -> Callable[[], torch.Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    return lambda: torch.autograd.grad(out, inputs, grads, retain_graph=True)[0]


def both_ways(function: Callable, inputs: list, *grads: torch.Tensor) -> Callable[[], torch.Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*inputs), inputs, grads)[0]
