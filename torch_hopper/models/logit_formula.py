"""What a call's logits are made of, and whether that is still as the call saw it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_internals import is_capturing, version_of
from ..blocks.linear import Linear, op_arguments
from ..functional.gemm import gemm
from ..specs.base import ceil_div

_ops = torch.ops.hopper


def unavailable(cause: str, remedy: str = "") -> RuntimeError:
    return RuntimeError(
        f"torch_hopper: a training call with labels computes its logits on first use, and {cause}."
        f" {remedy + ' Or call' if remedy else 'Call'} the model without labels, or use"
        ' optimize(model, skip=["*lm_head"]).'
    )


class Formula(NamedTuple):
    """`scale * z`, or with a cap `cap * tanh(scale * z)`, where z is the head's output."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def _scaled(self, dtype: torch.dtype) -> Tensor:
        arguments, _ = op_arguments([Linear(self.weight, self.bias), None, None], self.hidden)
        z = _ops._project.default(self.hidden, None, None, *arguments)[0].to(dtype)
        return z if self.scale == 1 else z * self.scale

    def values(self, dtype: torch.dtype) -> Tensor:
        z = self._scaled(dtype)
        return z if self.cap is None else z.tanh() * self.cap

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """Of the three tensors. A cap's slope is computed anew, as the values may be edited."""
        hidden, weight = self.hidden, self.weight
        if self.cap is not None:
            grad = torch.ops.aten.tanh_backward(grad * self.cap, self._scaled(grad.dtype).tanh())
        grad = (grad if self.scale == 1 else grad * self.scale).to(hidden.dtype)
        grad, rows = grad.reshape(-1, weight.shape[0]), hidden.reshape(-1, weight.shape[1])
        with torch.autocast(hidden.device.type, enabled=False):
            return (
                gemm(grad, weight.to(hidden.dtype)).view(hidden.shape) if needs[0] else None,
                gemm(grad.T, rows, out_dtype=weight.dtype) if needs[1] else None,
                grad.sum(0, dtype=weight.dtype) if needs[2] else None,
            )


def _sample(parameter: Tensor) -> Tensor:
    """A vector whole. Of a matrix, diagonals that cross every row and every column."""
    step = max(parameter.shape[-1] - 1, 1) if parameter.dim() == 2 else 1
    return torch.as_strided_copy(parameter.detach(), (ceil_div(parameter.numel(), step),), (step,))


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.view(torch.uint8).equal(second.view(torch.uint8))


class Snapshot:
    """Holds a formula's tensors without copying them, so it must notice when they change.

    Their versions show edits in place. Samples show what raises no version: a write through
    `.data`, a fused optimizer's step, and FSDP's gathering of newer weights into the same memory.
    """

    def __init__(self, formula: Formula) -> None:
        self._formula: Formula | None = formula
        self._tensors = [tensor for tensor in formula[:3] if tensor is not None]
        self._versions = [*map(version_of, self._tensors)]
        self._samples = [*map(_sample, self._tensors[1:])]
        self._was_captured = formula.hidden.is_cuda and is_capturing()

    def release(self) -> None:
        self._formula, self._tensors, self._samples = None, [], []

    def formula(self) -> Formula:
        """With the checks that autograd makes of saved tensors."""
        if self._formula is None:
            raise unavailable(
                "a backward has since freed what they are made of",
                "Use them before it, if only by logits.detach().",
            )
        if [*map(version_of, self._tensors)] != self._versions:
            raise unavailable(
                "the head's parameters or its input have since been edited in place",
                "Use them before that.",
            )
        weight = self._formula.weight
        if weight.untyped_storage().nbytes() == 0:
            raise unavailable(
                "the head's weight has since been freed, as FSDP does when it reshards",
                "Shard the module that holds the head with reshard_after_forward=False.",
            )
        return self._formula

    def values(self, dtype: torch.dtype) -> Tensor:
        """It waits for the GPU, unless a CUDA graph is being captured."""
        formula = self.formula()
        if not (formula.hidden.is_cuda and is_capturing()):
            if self._was_captured:
                raise unavailable("a CUDA graph has captured that call", "Use them in the capture.")
            if not all(map(_have_same_bits, map(_sample, self._tensors[1:]), self._samples)):
                raise unavailable(
                    "the head's parameters have since changed", "Use them before that."
                )
        return formula.values(dtype)
