"""`scaled_gemm`."""

import torch
from torch import Tensor

from ..reference import gemm as reference
from ..specs.gemm import UNGATED, Scales
from .checks import FLOATS, check_choice, check_tensor, refuse_shape
from .gemm import OUT_DTYPE, check_addend, check_matrices
from .gemm_launch import Product
from .registry import Call

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BLOCK = 128
RECIPES = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}
"""How much of M or N, and how much of K, shares a scale. 0 is all of it."""


def scale_shape(recipe: str, size: int, depth: int) -> tuple[int, ...]:
    """For an operand of [size, K]."""
    pairs = zip((size, depth), RECIPES[recipe], strict=True)
    return (
        ()
        if recipe == "tensor"
        else tuple((n + step - 1) // step if step else 1 for n, step in pairs)
    )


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
        product, scale_a, recipe_b = Product(self.a, self.b), self.scales[0], self.recipes[1]
        product.add_bias(self.bias)
        rows, columns = _described(self.scales[0], 0), _described(self.scales[1], 1)
        if any(RECIPES[recipe][1] for recipe in self.recipes):
            scaling = "columns" if RECIPES[recipe_b][0] == 1 else "blocks"
            rows = product.dense_scales(
                scale_a.reshape(1, 1) if scale_a.numel() == 1 else scale_a.T, product.m
            )
            if scaling == "columns":
                columns = product.dense_scales(self.scales[1], product.n)
        else:
            scaling = "fast" if self.is_fast or self.a.dtype == torch.int8 else "promoted"
            if columns.stride:
                columns = Scales(product.vector(self.scales[1][0]), 1, 0)
        product.scales = rows, columns
        return product.compute((product.m,), self.dtype, self.activation, scaling)


def _described(scale: Tensor, dim: int) -> Scales:
    """`dim` is the one that runs along M or N."""
    strides = [0, 0]
    if scale.dim() == 2:
        strides = [scale.stride(i) if scale.shape[i] > 1 else 0 for i in (dim, 1 - dim)]
    return Scales(scale.data_ptr(), *strides)
