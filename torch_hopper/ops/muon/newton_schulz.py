"""`newton_schulz`."""

import math
from collections.abc import Sequence

from torch import Tensor

from ...reference import muon as reference
from ...runtime.checks import (
    FLOATS,
    check_finite,
    check_sizes,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.op import Call
from .iteration import orthogonalise

COEFFICIENTS = 3.4445, -4.775, 2.0315


class NewtonSchulz(
    Call,
    schema=f"newton_schulz(Tensor x, *, float[] coefficients={list(COEFFICIENTS)},"
    " int steps=5, float eps=1e-07) -> Tensor",
):
    """`coefficients` holds the triples one after the other."""

    def __init__(
        self,
        x: Tensor,
        *,
        coefficients: Sequence[float] = COEFFICIENTS,
        steps: int = 5,
        eps: float = 1e-7,
    ) -> None:
        self.x, self.eps, self.device = x, eps, x.device
        check_tensor("x", x, x.device, floats_on(x.device, FLOATS))
        if x.dim() < 2:
            refuse_shape("x", x, "[..., rows, columns]")
        check_sizes(rows=x.shape[-2], columns=x.shape[-1])
        check_finite("steps", steps, at_least=0)
        check_finite("eps", eps, at_least=0)
        if len(coefficients) not in (3, 3 * steps):
            refuse("coefficients", coefficients, f"one triple, or one for each of {steps} steps")
        for value in coefficients:
            check_finite("each of coefficients", value)
        flat = list(coefficients) * (steps if len(coefficients) == 3 else 1)
        self.steps = list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))

    def flops(self) -> int:
        """Of the plain iteration, with both triangles."""
        short, long = sorted(self.x.shape[-2:])
        return 2 * len(self.steps) * math.prod(self.x.shape[:-2]) * short**2 * (2 * long + short)

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        return self.allocate().copy_(reference.newton_schulz(self.x, self.steps, self.eps))

    def launch(self) -> Tensor:
        if self.x.numel() == 0:
            return self.allocate()
        if not self.steps:
            return self.reference()  # which multiplies nothing
        out, shape = self.allocate(), (-1, *self.x.shape[-2:])
        orthogonalise(self.x.reshape(shape), out.view(shape), self.steps, self.eps)
        return out
