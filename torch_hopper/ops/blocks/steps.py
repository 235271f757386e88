"""Steps of a block that are no ops of their own."""

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...specs import gemm_parts as parts
from ...specs.gemm import FEW_ROWS
from ..gemm import activation_launch, few_rows
from ..gemm.gemm import Gemm
from ..gemm.launch import Operands
from ..gemm.linear import LinearAct
from ..gemm.matrices import describe, padded_width
from ..launching import dtype_name
from ..registry import Call


class GemmInto(Call):
    """Writes `alpha * a @ b + bias` to `out`, which may be some columns of a matrix, or adds it."""

    def __init__(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        *,
        adds: bool,
        alpha: float = 1.0,
    ) -> None:
        self.out, self.gemm = (
            out,
            Gemm(a, b, bias, out if adds else None, alpha=alpha, out_dtype=out.dtype),
        )

    def reference(self) -> None:
        self.out.copy_(self.gemm.reference())

    def launch(self) -> None:
        out, gemm, width = self.out, self.gemm, self.out.shape[1]
        has_work = gemm.a.numel() and width
        target = describe(out) if width == padded_width(width, out.dtype) else None
        if has_work and out.shape[0] <= FEW_ROWS and few_rows.suits(gemm.a, gemm.b.T):
            few_rows.compute(
                gemm.a, gemm.b.T, (), out.dtype, gemm.bias, gemm.c, gemm.alpha, out=out
            )
        elif has_work and target:
            operands = Operands(gemm.a, gemm.b)
            steps = operands.linear_steps(gemm.bias, gemm.c, gemm.alpha)
            operands.run(*steps, parts.Store(dtype_name(out.dtype), matrix=target))
        else:
            out.copy_(gemm.launch())


class PairedLinearAct(Call):
    """`linear_act` with a gate whose weight is one tensor, or one for each half."""

    def __init__(
        self, x: Tensor, weights: list[Tensor], bias: Tensor | None, activation: str, saves: bool
    ) -> None:
        self.x, self.weights, self.bias, self.activation = x, weights, bias, activation
        self.saves = saves

    def reference(self) -> tuple[Tensor, Tensor | None]:
        tensors = self.x, torch.cat(self.weights), self.bias
        return LinearAct(*tensors, activation=self.activation, save_preact=self.saves).reference()

    def launch(self) -> tuple[Tensor, Tensor | None]:
        gate, *other = self.weights
        if self.x.numel() == 0 or gate.numel() == 0:
            return self.reference()
        return activation_launch.linear_act(
            self.x, gate, self.bias, self.activation, self.saves, *other
        )


class GatedActivation(Call):
    """[rows, 2 hidden] -> [rows, hidden]."""

    def __init__(self, preact: Tensor, activation: str) -> None:
        self.preact, self.activation = preact, activation

    def reference(self) -> Tensor:
        out = reference.activate(self.activation, reference.widened(self.preact))
        return out.to(self.preact.dtype)

    def launch(self) -> Tensor:
        if self.preact.numel() == 0:
            return self.reference()
        return activation_launch.activate(self.preact, self.activation)


def joined(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    whole = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
    return whole if whole.dtype == dtype else whole.to(dtype)
