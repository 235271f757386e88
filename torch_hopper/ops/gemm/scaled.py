"""`scaled_gemm`."""

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...specs.gemm import FEW_ROWS
from ...specs.gemm_parts import (
    UNGATED,
    Activation,
    BlockScaledLoop,
    Dequantize,
    MainLoop,
    PromotingLoop,
    Scales,
    Step,
)
from ..checks import FLOAT8, FLOATS, check_choice, check_tensor, refuse_shape
from ..quantize.recipes import RECIPES, scale_shape
from ..registry import Call
from . import few_rows
from .gemm import OUT_DTYPE, check_addend, check_matrices
from .launch import Operands


class ScaledGemm(
    Call,
    schema="scaled_gemm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, *,"
    f' str recipe_a="tensor", str recipe_b="tensor", str activation="none", {OUT_DTYPE},'
    " bool use_fast_accum=False) -> Tensor",
):
    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        *,
        recipe_a: str = "tensor",
        recipe_b: str = "tensor",
        activation: str = "none",
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> None:
        self.a, self.b, self.bias, self.device = a, b, bias, a.device
        self.scales, self.recipes = (scale_a, scale_b), (recipe_a, recipe_b)
        self.activation, self.dtype, self.is_fast = (
            activation,
            out_dtype or torch.bfloat16,
            use_fast_accum,
        )
        check_tensor("a", a, a.device, (*FLOAT8, torch.int8))
        check_tensor("b", b, a.device, FLOAT8 if a.dtype in FLOAT8 else (torch.int8,))
        check_matrices(a, b)
        check_choice("recipe_a", recipe_a, ("tensor", "row", "1x128"))
        check_choice("recipe_b", recipe_b, RECIPES)
        check_choice("activation", activation, ("none", *UNGATED))
        check_choice("out_dtype", self.dtype, FLOATS)
        check_addend("bias", bias, a, b.shape[1:])
        shapes = scale_shape(recipe_a, *a.shape), scale_shape(recipe_b, *b.shape[::-1])[::-1]
        for name, scale, shape in zip(("scale_a", "scale_b"), self.scales, shapes, strict=True):
            check_tensor(name, scale, a.device, (torch.float32,), shape or None)
            if not shape and scale.numel() != 1:
                refuse_shape(name, scale, 'that of a single element, for the recipe "tensor"')

    def allocate(self) -> Tensor:
        return self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.dtype)

    def reference(self) -> Tensor:
        a = reference.dequantised(self.a, self.scales[0], RECIPES[self.recipes[0]])
        b = reference.dequantised(self.b, self.scales[1], RECIPES[self.recipes[1]][::-1])
        return self.allocate().copy_(
            reference.activate(self.activation, reference.product(a, b, self.bias))
        )

    def launch(self) -> Tensor:
        if self.a.numel() == 0 or self.b.numel() == 0:
            return self.reference()
        (scale_a, scale_b), sizes = self.scales, self.a.shape[:1]
        scales = rows, columns = _described(scale_a, 0), _described(scale_b, 1)
        has_blocks = any(RECIPES[recipe][1] for recipe in self.recipes)
        is_linear = not has_blocks and self.activation == "none"
        if is_linear and sizes[0] <= FEW_ROWS and few_rows.suits(self.a, weight := self.b.T):
            return few_rows.compute(self.a, weight, sizes, self.dtype, self.bias, scales=scales)
        operands = Operands(self.a, self.b)
        steps: list[Step] = [operands.bias(self.bias)]
        if has_blocks:
            per_column = RECIPES[self.recipes[1]][0] == 1
            by_block = scale_a.reshape(1, 1) if scale_a.numel() == 1 else scale_a.T
            operands.main_loop = BlockScaledLoop(
                per_column,
                rows=operands.dense_scales(by_block, operands.problem.m),
                columns=operands.dense_scales(scale_b, operands.problem.n)
                if per_column
                else columns,
            )
        else:
            is_fast = self.is_fast or self.a.dtype == torch.int8
            operands.main_loop = MainLoop() if is_fast else PromotingLoop()
            if columns.stride:
                columns = Scales(operands.inputs.vectors(scale_b[0]).address, 1)
            steps.insert(0, Dequantize(rows=rows, columns=columns))
        if self.activation != "none":
            steps.append(Activation(self.activation))
        return operands.compute(steps, sizes, self.dtype)


def _described(scale: Tensor, dim: int) -> Scales:
    """`dim` is the one that runs along M or N."""
    strides = [0, 0]
    if scale.dim() == 2:
        strides = [scale.stride(i) if scale.shape[i] > 1 else 0 for i in (dim, 1 - dim)]
    return Scales(scale.data_ptr(), *strides)
