"""The second layer of `mlp`, whose backward goes through the activation and computes it again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.checks import check_choice, check_tensor
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.gemm.parts import GATED, UNGATED
from . import activation_launch
from .linear import Linear, activation_letters


def _check_preact(saved: Tensor, sizes: list[int], weight: Tensor, activation: str) -> int:
    """Returns 2 for a gated activation, and else 1."""
    check_choice("activation", activation, (*UNGATED, *GATED))
    halves = 2 if activation in GATED else 1
    check_tensor(
        "preact", saved, weight.device, (weight.dtype,), (*sizes, halves * weight.shape[1])
    )
    return halves


class LinearOfActivation(
    Linear,
    schema="_linear_of_activation(Tensor input, Tensor weight, Tensor? bias, Tensor preact,"
    " *, str activation) -> Tensor",
):
    """`input` is the activation of `preact`, which gets the gradient in its place."""

    batched_as_rows = "input", "preact"

    def __init__(
        self, source: Tensor, weight: Tensor, bias: Tensor | None, saved: Tensor, *, activation: str
    ) -> None:
        super().__init__(source, weight, bias)
        _check_preact(saved, self.sizes, weight, activation)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        hidden = activation_letters(given.input, given.activation)
        inputs = {"input": hidden, "preact": hidden, "weight": "o" + hidden[-1], "bias": "o"}
        return Sharding(inputs, [hidden[:-1] + "o"], ("bias",))


class BackwardThroughActivation(
    Call,
    schema="_backward_through_activation(Tensor grad_out, Tensor weight, Tensor preact,"
    " str activation) -> Tensor",
):
    """Gives [..., parts, hidden]: the gradient of each half of `preact`, then the activation."""

    def __init__(
        self,
        grad_out: Tensor,
        weight: Tensor,
        saved: Tensor,
        activation: str,
        low_rank: Sequence[Tensor] = (),
    ) -> None:
        """Only a block gives `low_rank`: see `Operands.low_rank`."""
        self.operands, self.activation = (grad_out, weight, saved), activation
        self.low_rank = low_rank
        self.device, sizes = saved.device, list(saved.shape[:-1])
        check_tensor("grad_out", grad_out, self.device, (weight.dtype,), (*sizes, weight.shape[0]))
        self.shape = *sizes, _check_preact(saved, sizes, weight, activation) + 1, weight.shape[1]

    def flops(self) -> int:
        grad_out, weight, _preact = self.operands
        return 2 * grad_out.numel() * weight.shape[1]

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        hidden = activation_letters(given.preact, given.activation)
        inputs = {"grad_out": hidden[:-1] + ".", "weight": "." + hidden[-1], "preact": hidden}
        return Sharding(inputs, [f"{hidden[:-1]}.{hidden[-1]}"])

    def allocate(self) -> Tensor:
        return self.operands[2].new_empty(self.shape)

    def reference(self) -> Tensor:
        grad_out, weight, saved = self.operands
        grad = reference.product(*reference.lengthened(grad_out, weight, self.low_rank))
        saved = reference.widened(saved)
        parts = (
            reference.activation_backward(self.activation, grad, saved),
            reference.activate(self.activation, saved),
        )
        return self.allocate().copy_(torch.cat(parts, -1).view(self.shape))

    def launch(self) -> Tensor:
        _, weight, saved = self.operands
        if saved.numel() == 0 or weight.numel() == 0:
            return self.reference()  # which multiplies nothing
        return activation_launch.backward_through_activation(
            *self.operands, self.activation, self.low_rank
        )
