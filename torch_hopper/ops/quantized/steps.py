"""Steps of other ops, on quantised weights that have been checked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...reference.gemm import lengthened, product
from ...runtime.op import Call
from ...specs.quantized.rules import Plan
from ..gemm.gemm import Gemm
from . import launch
from .weights import Quantized


class Widen(Call):
    """The weights, one below the other."""

    def __init__(self, weights: Sequence[Quantized], dtype: torch.dtype) -> None:
        self.weights, self.dtype, self.device = weights, dtype, weights[0].data.device

    def allocate(self) -> Tensor:
        first, rows = self.weights[0], sum(weight.shape[0] for weight in self.weights)
        return first.data.new_empty(rows, *first.shape[1:], dtype=self.dtype)

    def reference(self) -> Tensor:
        return self.allocate().copy_(torch.cat([weight.reference() for weight in self.weights]))

    def launch(self) -> Tensor:
        out = self.allocate()
        parts = out.split_with_sizes([weight.shape[0] for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            launch.widen(weight, part)
        return out


class QuantizedInto(Call):
    """Writes `x @ weight.T + bias + addend + low @ up.T` to `out`, and widens in registers."""

    def __init__(
        self,
        plan: Plan,
        out: Tensor,
        x: Tensor,
        weight: Quantized,
        bias: Tensor | None,
        addend: Tensor | None,
        low_rank: Sequence[Tensor],
    ) -> None:
        self.plan, self.out, self.x, self.weight = plan, out, x, weight
        self.bias, self.addend, self.low_rank = bias, addend, low_rank

    def reference(self) -> None:
        weight = Widen([self.weight], self.x.dtype).reference()
        factors = lengthened(self.x, weight.T, self.low_rank)
        self.out.copy_(product(*factors, self.bias, self.addend))

    def launch(self) -> None:
        addend = self.addend
        if self.low_rank:
            low, up = self.low_rank
            addend = Gemm(low, up.T, None, addend, out_dtype=torch.float32).launch()
        launch.multiply(self.plan, self.out, self.x, self.weight, self.bias, addend)
