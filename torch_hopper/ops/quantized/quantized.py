"""`dequantize` and `quantized_linear`."""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference.gemm import product
from ...runtime.autocast import Autocast
from ...runtime.checks import (
    FLOATS,
    HALVES,
    check_choice,
    check_sizes,
    check_tensor,
    floats_on,
    refuse_shape,
)
from ...runtime.declarations import Checkpoint
from ...runtime.launching import as_matrix
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.quantized.formats import FORMATS
from ..gemm.gemm import check_addend
from ..gemm.linear import Linear
from . import launch
from .steps import Widen
from .weights import Quantized


def _weight_letters(given: Any) -> tuple[str, str]:
    """Of N and of K. A shard must hold whole groups."""
    format, (n, width) = FORMATS[given.format], given.data.shape[-2:]
    splits_k = width * format.per_byte % (format.group or 1) == 0
    return "." if n % format.group_rows else "n", "k" if splits_k else "."


class Dequantize(
    Widen,
    schema="dequantize(Tensor data, Tensor scale, *, str format, ScalarType? out_dtype=None)"
    " -> Tensor",
):
    def __init__(
        self, data: Tensor, scale: Tensor, *, format: str, out_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__([Quantized(format, data, scale)], out_dtype or torch.bfloat16)
        self.weights[0].check(self.device, 3 if data.dim() == 3 else 2)
        check_choice("out_dtype", self.dtype, floats_on(self.device, FLOATS))

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = "e" * (given.data.ndim - 2) + "".join(_weight_letters(given))
        return Sharding({"data": letters, "scale": letters}, [letters], even="nk")


class QuantizedLinear(
    Call,
    schema="quantized_linear(Tensor input, Tensor data, Tensor scale, Tensor? bias=None,"
    " Tensor? residual=None, *, str format) -> Tensor",
):
    autocast = Autocast(("input",))
    batched_as_rows = "input", "residual"
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        data: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        format: str,
    ) -> None:
        self.source, self.bias, self.residual, self.device = source, bias, residual, source.device
        self.weight = Quantized(format, data, scale)
        check_tensor("input", source, self.device, floats_on(self.device, HALVES))
        self.weight.check(self.device, 2)
        width, in_features = self.weight.shape
        if source.dim() == 0 or source.shape[-1] != in_features:
            refuse_shape("input", source, f"[..., {in_features}], as data has so many in each row")
        self.shape = *source.shape[:-1], width
        self.rows = math.prod(self.shape[:-1])
        check_sizes(M=self.rows)
        check_addend("bias", bias, source, (width,))
        check_addend("residual", residual, source, self.shape)

    def flops(self) -> int:
        return 2 * self.source.numel() * self.shape[-1]

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows, (n, k) = row_letters(given.input), _weight_letters(given)
        inputs = {"input": rows + k, "data": n + k, "scale": n + k, "bias": n, "residual": rows + n}
        return Sharding(inputs, [rows + n], ("bias", "residual"), even="nk")

    def allocate(self) -> Tensor:
        return self.source.new_empty(self.shape)

    def reference(self) -> Tensor:
        weight = Widen([self.weight], self.source.dtype).reference()
        return self.allocate().copy_(product(self.source, weight.T, self.bias, self.residual))

    def launch(self) -> Tensor:
        source, residual = self.source, self.residual
        if self.rows == 0:
            return self.allocate()
        if plan := launch.plan_for(self.rows, source.dtype, self.weight):
            out, residual = self.allocate(), None if residual is None else as_matrix(residual)
            launch.multiply(
                plan, as_matrix(out), as_matrix(source), self.weight, self.bias, residual
            )
            return out
        weight = Widen([self.weight], source.dtype).launch()
        return Linear(source, weight, self.bias, residual).launch()
