"""`mlp` as one kernel, where no gradient needs the hidden tensor."""

import math
from typing import Any

from torch import Tensor

from ...runtime.autocast import Autocast
from ...runtime.checks import HALVES, check_tensor, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import as_matrix, dtype_name
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.gemm import parts
from ...specs.gemm.back_to_back import SecondLayer, tile_columns
from ...specs.gemm.parts import GATED
from .activation_launch import layer_operands
from .gemm import check_addend
from .linear import Linear, LinearAct
from .matrices import new_output, rows_of, trimmed


def fused_columns(weight_in: Tensor, weight_out: Tensor, activation: str) -> int:
    """See `tile_columns`."""
    if weight_in.dim() != 2 or weight_out.dim() != 2:
        return 0
    (out_features, hidden), halves = weight_out.shape, 2 if activation in GATED else 1
    return tile_columns(weight_in.shape[1], hidden, halves, out_features)


class BackToBack(
    Call,
    schema="_back_to_back(Tensor input, Tensor weight_in, Tensor weight_out, Tensor? bias_in=None,"
    " Tensor? bias_out=None, *, str activation) -> Tensor",
):
    autocast = Autocast(("input", "weight_in", "weight_out"))
    batched_as_rows = ("input",)
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        weight_in: Tensor,
        weight_out: Tensor,
        bias_in: Tensor | None = None,
        bias_out: Tensor | None = None,
        *,
        activation: str,
    ) -> None:
        self.first = LinearAct(source, weight_in, bias_in, activation=activation, save_preact=False)
        self.weight, self.bias, self.device = weight_out, bias_out, source.device
        hidden = self.first.width // (2 if activation in GATED else 1)
        check_tensor("weight_out", weight_out, self.device, (source.dtype,))
        if weight_out.dim() != 2 or weight_out.shape[1] != hidden:
            refuse_shape("weight_out", weight_out, f"[out_features, {hidden}]")
        check_addend("bias_out", bias_out, source, weight_out.shape[:1])

    def flops(self) -> int:
        return self.first.flops() + 2 * math.prod(self.first.sizes) * self.weight.numel()

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows, hidden = row_letters(given.input), "." if given.activation in GATED else "h"
        layers = {"weight_in": hidden + ".", "bias_in": hidden, "weight_out": "n" + hidden}
        return Sharding(
            {"input": rows + ".", **layers, "bias_out": "n"}, [rows + "n"], ("bias_out",)
        )

    def allocate(self) -> Tensor:
        return self.first.source.new_empty((*self.first.sizes, self.weight.shape[0]))

    def reference(self) -> Tensor:
        return Linear(self.first.reference()[0], self.weight, self.bias).reference()

    def launch(self) -> Tensor:
        first, width = self.first, len(self.weight)
        source, columns = first.source, fused_columns(first.weight, self.weight, first.activation)
        if first.is_empty or not width or not columns:
            return Linear(first.launch()[0], self.weight, self.bias).launch()
        dtype, layer = (
            dtype_name(source.dtype, HALVES),
            (first.weight, first.bias, first.activation),
        )
        operands, first_bias = layer_operands(as_matrix(source), *layer, transposed=False)
        out, bias = new_output(source, first.sizes, width, source.dtype), operands.bias(self.bias)
        second = SecondLayer(
            dtype,
            columns,
            matrix=rows_of(out, operands.problem.m),
            weight=operands.inputs.dense_in(self.weight),
            bias=bias.vectors,
            is_float32=bias.is_float32,
            width=width,
        )
        operands.run(first_bias, parts.Activation(first.activation), second)
        return trimmed(out, width)
