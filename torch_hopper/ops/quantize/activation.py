"""Quantises an activation, or its input's gradient, as it computes it."""

from typing import Any

from torch import Tensor

from ...reference import gemm as reference
from ...runtime.checks import HALVES
from ...runtime.launching import dtype_name
from ...specs.gemm.parts import GATED
from ...specs.quantize import kernels as specs
from ..gemm.matrices import Matrices
from .quantize import QuantizeBoth
from .recipes import RECIPES, SCALE_BLOCK


class QuantizeActivation(QuantizeBoth):
    """Both are matrices, and the activation's width is a multiple of 8."""

    def __init__(
        self,
        preact: Tensor,
        grad_out: Tensor | None,
        activation: str,
        *options: Any,
    ) -> None:
        self.grad_out, self.activation = grad_out, activation
        self.hidden = preact.shape[1] // (1 + (activation in GATED))
        super().__init__(preact, *options)

    def shape_of(self, source: Tensor) -> tuple[int, ...]:
        return source.shape[0], self.hidden if self.grad_out is None else source.shape[1]

    def matrix(self) -> Tensor:
        preact = reference.widened(self.source)
        if self.grad_out is None:
            return reference.activate(self.activation, preact)
        return reference.activation_backward(
            self.activation, reference.widened(self.grad_out), preact
        )

    def new_spec(self, **fields: Any) -> specs.Quantize:
        fields["dtype"], self._inputs = dtype_name(self.source.dtype, HALVES), Matrices()
        if self.grad_out is not None:
            fields |= {"is_gradient": True, "grad": self._inputs.whole_vectors(self.grad_out)}
            has_blocks = RECIPES[self.recipes[0]][1] and self.hidden % SCALE_BLOCK == 0
            fields["takes_both_halves"] = bool(has_blocks) and self.activation in GATED
        return specs.QuantizeActivation(**fields, activation=self.activation, hidden=self.hidden)
