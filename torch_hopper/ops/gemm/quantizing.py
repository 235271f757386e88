"""The steps of an MLP in fp8 that take a product through the activation, and quantise it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.launching import dtype_name
from ...runtime.op import Call, Composed
from ...specs.gemm import parts
from ...specs.quantize import gemms
from ..quantize.activation import QuantizeActivation
from ..quantize.quantize import QuantizeBoth
from ..quantize.recipes import SCALE_BLOCK
from .launch import Operands
from .scaled import ScaledGemm


class _ThroughActivation(Composed):
    """`options` are those of `QuantizeBoth`. Most gates need only the GEMM's own kernel."""

    output: type[gemms.QuantizingOutput]
    transposed_recipe: str

    def __init__(self, product: ScaledGemm, activation: str, *options: Any) -> None:
        self.product, self.activation, self.options = product, activation, options
        self.hidden = product.b.shape[1] // self.output.halves

    def _suits(self) -> bool:
        product, (dtype, *_, transposed) = self.product, self.options
        recipes = (*product.recipes, transposed) == ("1x128", "128x128", self.transposed_recipe)
        is_usual = recipes and dtype == torch.float8_e4m3fn and product.dtype in HALVES
        has_blocks = self.hidden > 0 and self.hidden % SCALE_BLOCK == 0 and product.a.numel() > 0
        return is_usual and has_blocks and self.activation in parts.GATED

    def _run(
        self, operands: Operands, steps: list[parts.Step], preact: Tensor, like: Tensor
    ) -> tuple:
        """`like` has the shape of what is quantised."""
        quantizer = QuantizeBoth(like, *self.options)
        outputs, (plain, transposed) = quantizer.new_sides(gemms.PIECE)
        output = self.output(
            dtype_name(preact.dtype),
            self.activation,
            matrix=_in_halves(operands.inputs.dense_in(preact), self.hidden * preact.itemsize),
            plain=plain,
            transposed=transposed,
        )
        operands.compose = gemms.QuantizingGemm
        operands.run(*steps, output)
        return quantizer.finished(outputs)


def _in_halves(matrix: parts.Matrix, half_stride: int) -> parts.Matrix:
    return matrix._replace(half_stride=half_stride)


class ActivatedProduct(_ThroughActivation):
    """Gives the product, and then its quantised activation."""

    output, transposed_recipe = gemms.QuantizedActivation, "128x128"

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        preact = run(self.product)
        return preact, *run(QuantizeActivation(preact, None, self.activation, *self.options))

    def launch(self) -> tuple:
        if not self._suits():
            return super().launch()
        (operands, (bias,)), preact = self.product.composition(), self.product.allocate()
        assert isinstance(bias, parts.Bias)
        weight, hidden = operands.b.matrix, self.hidden
        matrix = _in_halves(weight, hidden * weight.stride)
        operands.b = parts.GatedLoader(operands.b.dtype, matrix=matrix)
        operands.problem = operands.problem._replace(n=hidden)
        bias = replace(bias, vectors=_in_halves(bias.vectors, 4 * hidden))
        return preact, *self._run(operands, [bias], preact, preact[:, :hidden])


class DifferentiatedProduct(_ThroughActivation):
    """The product is the gradient of the activation's output. Gives that of `preact`, quantised."""

    output, transposed_recipe = gemms.QuantizedActivationBackward, "1x128"

    def __init__(self, preact: Tensor, *args: Any) -> None:
        super().__init__(*args)
        self.preact = preact

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        grad = run(self.product)
        return run(QuantizeActivation(self.preact, grad, self.activation, *self.options))

    def launch(self) -> tuple:
        if not self._suits():
            return super().launch()
        return self._run(self.product.composition()[0], [], self.preact, self.preact)
