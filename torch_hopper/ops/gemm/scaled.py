"""`scaled_gemm` and `scaled_grouped_gemm`."""

from typing import Any

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.checks import FLOAT8, FLOATS, check_choice, check_tensor, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import address
from ...runtime.op import Call
from ...specs.gemm.kernels import FEW_ROWS
from ...specs.gemm.parts import (
    UNGATED,
    Activation,
    Addend,
    BlockScaledLoop,
    Dequantize,
    GroupedM,
    MainLoop,
    PromotingLoop,
    Scales,
    Step,
    ZeroRest,
)
from ..quantize.recipes import RECIPES, scale_shape
from . import few_rows
from .gemm import OUT_DTYPE, GroupedGemm, check_addend, check_matrices
from .launch import Operands

_OPERANDS = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b"
_RECIPES = 'str recipe_a="tensor", str recipe_b="tensor"'


class ScaledGemm(
    Call,
    schema=f"scaled_gemm({_OPERANDS}, Tensor? bias=None, *, {_RECIPES},"
    f' str activation="none", {OUT_DTYPE}, bool use_fast_accum=False) -> Tensor',
):
    checkpoint = Checkpoint.SAVE
    rank_of_b = 2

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
        check_matrices(a, b, ((2,), (self.rank_of_b,)))
        check_choice("recipe_a", recipe_a, ("tensor", "row", "1x128"))
        check_choice("recipe_b", recipe_b, RECIPES)
        check_choice("activation", activation, ("none", *UNGATED))
        check_choice("out_dtype", self.dtype, FLOATS)
        *groups, k, n = b.shape
        check_addend("bias", bias, a, (*groups, n))
        shapes = scale_shape(recipe_a, *a.shape), (*groups, *scale_shape(recipe_b, n, k)[::-1])
        for name, scale, shape in zip(("scale_a", "scale_b"), self.scales, shapes, strict=True):
            check_tensor(name, scale, a.device, (torch.float32,), shape or None)
            if not shape and scale.numel() != 1:
                refuse_shape(name, scale, 'that of a single element, for the recipe "tensor"')

    def flops(self) -> int:
        return 2 * self.a.numel() * self.b.shape[-1]

    def allocate(self) -> Tensor:
        return self.a.new_empty((self.a.shape[0], self.b.shape[-1]), dtype=self.dtype)

    def reference(self) -> Tensor:
        a = reference.dequantised(self.a, self.scales[0], RECIPES[self.recipes[0]])
        b = reference.dequantised(self.b, self.scales[1], RECIPES[self.recipes[1]][::-1])
        return self.allocate().copy_(
            reference.activate(self.activation, reference.product(a, b, self.bias))
        )

    def launch(self) -> Tensor:
        if self.a.numel() == 0 or self.b.numel() == 0:
            return self.reference()
        sizes = self.a.shape[:1]
        is_linear = not self._has_blocks and self.activation == "none"
        if is_linear and sizes[0] <= FEW_ROWS and few_rows.suits(self.a, weight := self.b.T):
            scales = _described(self.scales[0], -2), _described(self.scales[1], -1)
            return few_rows.compute(self.a, weight, sizes, self.dtype, self.bias, scales=scales)
        operands, steps = self.composition()
        if self.activation != "none":
            steps.append(Activation(self.activation))
        return operands.compute(steps, sizes, self.dtype)

    @property
    def _has_blocks(self) -> bool:
        return any(RECIPES[recipe][1] for recipe in self.recipes)

    def composition(self) -> tuple[Operands, list[Step]]:
        (scale_a, scale_b), operands = self.scales, Operands(self.a, self.b)
        columns, bias = _described(scale_b, -1), operands.bias(self.bias)
        if self._has_blocks:
            if per_column := RECIPES[self.recipes[1]][0] == 1:
                columns = operands.dense_scales(scale_b, operands.problem.n)
            by_block = scale_a.reshape(1, 1) if scale_a.numel() == 1 else scale_a.T
            rows = operands.dense_scales(by_block, operands.problem.m)
            operands.main_loop = BlockScaledLoop(per_column, rows=rows, columns=columns)
            return operands, [bias]
        is_fast = self.is_fast or self.a.dtype == torch.int8
        operands.main_loop = MainLoop() if is_fast else PromotingLoop()
        if columns.stride:
            vectors = operands.inputs.vectors(scale_b[..., 0, :])
            columns = Scales(vectors.address, 1, batch_stride=vectors.batch_stride // 4)
        return operands, [Dequantize(rows=_described(scale_a, -2), columns=columns), bias]


class ScaledGemmWithAddend(ScaledGemm):
    """A step of `fp8_linear`. Even without an addend, a launch plan may give its kernel one."""

    def __init__(self, addend: Tensor | None, *args: Any, **options: Any) -> None:
        """The addend has the result's dtype."""
        super().__init__(*args, **options)
        self.addend = addend

    def _added(self, product: Tensor) -> Tensor:
        return product if self.addend is None else product.add_(self.addend)

    def reference(self) -> Tensor:
        return self._added(super().reference())

    def launch(self) -> Tensor:
        """Only the recipe of `optimize` has such kernels."""
        suits = self.recipes == ("1x128", "128x128") and self.dtype != torch.float16
        if not (suits and self.a.numel() and self.b.numel()):
            return self._added(super().launch())
        (operands, steps), added = self.composition(), Addend()
        if self.addend is not None:
            matrix, is_float32 = operands.inputs.dense_in(self.addend), self.dtype == torch.float32
            added = Addend(matrix=matrix, beta=1.0, is_float32=int(is_float32))
        return operands.compute([added, *steps], self.a.shape[:1], self.dtype)


class ScaledGroupedGemm(
    ScaledGemm,
    schema=f"scaled_grouped_gemm({_OPERANDS}, Tensor offs, Tensor? bias=None, *, {_RECIPES},"
    f" {OUT_DTYPE}, bool use_fast_accum=False) -> Tensor",
):
    rank_of_b = 3

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        offs: Tensor,
        bias: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(a, b, scale_a, scale_b, bias, **options)
        self.offs = offs
        check_tensor("offs", self.offs, self.device, (torch.int32,), self.b.shape[:1])
        self.scales = scale_a, scale_b[:, None, None] if scale_b.dim() == 1 else scale_b

    def reference(self) -> Tensor:
        blocks = RECIPES[self.recipes[0]], RECIPES[self.recipes[1]][::-1]
        a, b = map(reference.dequantised, (self.a, self.b), self.scales, blocks)
        return reference.grouped(a, b, self.offs, self.bias, self.allocate())

    def launch(self) -> Tensor:
        if self.a.numel() == 0 or self.b.numel() == 0:
            a, b = (x.new_empty(x.shape, dtype=torch.bfloat16) for x in (self.a, self.b))
            wide = GroupedGemm(a, b, self.offs, self.bias, out_dtype=torch.float32).launch()
            return wide.to(self.dtype)
        operands, steps = self.grouped_composition(has_rest=1)
        return operands.compute(steps, self.a.shape[:1], self.dtype)

    def grouped_composition(self, has_rest: int) -> tuple[Operands, list[Step]]:
        (operands, steps), self.offs = self.composition(), self.offs.contiguous()
        operands.scheduler = GroupedM(offsets=address(self.offs), has_rest=has_rest)
        return operands, [*steps, ZeroRest()]


def _described(scale: Tensor, dim: int) -> Scales:
    """`dim` is the one that runs along M or N."""
    dims = (dim, -3 - dim, -3)[: scale.dim()] if scale.dim() > 1 else ()
    return Scales(address(scale), *(scale.stride(i) if scale.shape[i] > 1 else 0 for i in dims))
