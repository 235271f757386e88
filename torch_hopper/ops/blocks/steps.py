"""A block's GEMMs and activations, as steps that are no ops of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.launching import dtype_name
from ...runtime.op import Call
from ...specs.gemm import parts
from ...specs.gemm.kernels import FEW_ROWS
from ..gemm import activation_launch, few_rows, listed
from ..gemm.gemm import Gemm
from ..gemm.launch import Operands
from ..gemm.linear import LinearAct
from ..gemm.matrices import describe, is_column_major, padded_width
from ..norm.launch import add_up

_UNSPLIT_ROWS = 4096
"""Up to here, one launch for several thin GEMMs gains more than splitting their K would."""


class GemmInto(Call):
    """Writes `alpha * a @ b + bias + addend` to `out`, which may be some columns of a matrix.

    `low_rank` joins the sum before it is rounded, or a young adapter's small share would be lost.
    """

    def __init__(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        *,
        alpha: float = 1.0,
        low_rank: Sequence[Tensor] = (),
    ) -> None:
        self.out, self.factors, self.low_rank = out, (a, b), low_rank
        self.bias, self.addend, self.alpha = bias, addend, alpha

    def _gemm(self, a: Tensor, b: Tensor, addend: Tensor | None) -> Gemm:
        return Gemm(a, b, self.bias, addend, alpha=self.alpha, out_dtype=self.out.dtype)

    def reference(self) -> None:
        factors = reference.lengthened(*self.factors, self.low_rank)
        self.out.copy_(self._gemm(*factors, self.addend).reference())

    def launch(self) -> None:
        out, (a, b), addend = self.out, self.factors, self.addend
        has_work = a.numel() and b.numel()
        is_few = has_work and len(out) <= FEW_ROWS and few_rows.suits(a, b.T)
        if has_work and not is_few and (target := _as_target(out)):
            operands = Operands(a, b)
            steps = operands.low_rank(self.low_rank)
            steps += operands.linear_steps(self.bias, addend, self.alpha)
            return operands.run(*steps, parts.Store(dtype_name(out.dtype), matrix=target))
        if self.low_rank:
            low, up = self.low_rank
            term = Gemm(low, up.T, None, addend, alpha=self.alpha, out_dtype=torch.float32)
            addend = term.launch()
        if is_few:
            few_rows.compute(a, b.T, (), out.dtype, self.bias, addend, self.alpha, out=out)
        else:
            out.copy_(self._gemm(a, b, addend).launch())


class WeightGradient(GemmInto):
    """Writes `grad.T @ x` to `out`, and the bias's gradient to `of_bias`."""

    def __init__(self, out: Tensor, grad: Tensor, x: Tensor, of_bias: Tensor | None = None) -> None:
        self.grad, self.of_bias, self._has_grad_as_a = grad, of_bias, not is_column_major(out)
        super().__init__(*((out, grad.T, x) if self._has_grad_as_a else (out.T, x.T, grad)))

    def _sum_rows(self) -> None:
        if self.of_bias is not None:
            torch.sum(self.grad, 0, dtype=self.of_bias.dtype, out=self.of_bias)

    def reference(self) -> None:
        super().reference()
        self._sum_rows()

    def launch(self) -> None:
        can_sum = self._has_grad_as_a and all(map(Tensor.numel, self.factors))
        if self.of_bias is None or not (can_sum and (target := _as_target(self.out))):
            super().launch()
            return self._sum_rows()
        operands = Operands(*self.factors, transposed=(True, True))
        store = parts.Store(dtype_name(self.out.dtype), matrix=target)
        sums = operands.run_and_sum_rows(*operands.linear_steps(None, None), store)
        return add_up(sums, len(self.of_bias), [self.of_bias, None])


def _as_target(out: Tensor) -> parts.Matrix | None:
    return describe(out) if out.shape[1] == padded_width(out.shape[1], out.dtype) else None


class AdapterGradients(Call):
    """Plain GEMMs of one K, whose outputs are contiguous."""

    def __init__(self, steps: Sequence[GemmInto]) -> None:
        self.steps = steps

    def reference(self) -> None:
        for step in self.steps:
            step.reference()

    def launch(self) -> None:
        pairs, outputs = [step.factors for step in self.steps], [step.out for step in self.steps]
        is_usual = all(is_column_major(a) and is_column_major(b.T) for a, b in pairs)
        if is_usual and len(pairs[0][1]) <= _UNSPLIT_ROWS and all(map(_as_target, outputs)):
            return listed.store(pairs, outputs, parts.ShortListed)
        for step in self.steps:
            step.launch()


class PairedLinearAct(Call):
    """`linear_act` whose weight is one tensor, or one for each half of a gate."""

    def __init__(
        self,
        x: Tensor,
        weights: list[Tensor],
        bias: Tensor | None,
        activation: str,
        saves: bool,
        low_rank: Sequence[Tensor],
    ) -> None:
        """`low_rank` is empty, or has an up for each weight."""
        self.x, self.weights, self.bias, self.activation = x, weights, bias, activation
        self.saves, self.low_rank = saves, low_rank

    def reference(self) -> tuple[Tensor, Tensor | None]:
        x, b = reference.lengthened(self.x, torch.cat(self.weights).T, self.low_rank)
        step = LinearAct(x, b.T, self.bias, activation=self.activation, save_preact=self.saves)
        return step.reference()

    def launch(self) -> tuple[Tensor, Tensor | None]:
        (gate, *others), term = self.weights, self.low_rank
        if self.x.numel() == 0 or gate.numel() == 0:
            return self.reference()
        second = others[0] if others else None
        if term and second is None and self.activation in parts.GATED:
            term = term[0], term[1].unflatten(0, (2, -1))
        return activation_launch.linear_act(
            self.x, gate, self.bias, self.activation, self.saves, second, term
        )


class Activate(Call):
    """[rows, hidden, or twice that under a gate] -> [rows, hidden]."""

    def __init__(self, preact: Tensor, activation: str) -> None:
        self.preact, self.activation = preact, activation

    def reference(self) -> Tensor:
        out = reference.activate(self.activation, reference.widened(self.preact))
        return out.to(self.preact.dtype)

    def launch(self) -> Tensor:
        if self.preact.numel() == 0:
            return self.reference()
        return activation_launch.activate(self.preact, self.activation)
