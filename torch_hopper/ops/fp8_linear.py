"""`fp8_linear`, which is a private op that also returns what its backward needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import FLOATS, HALVES, check_choice, check_tensor, floats_on
from .gemm_launch import as_matrix
from .linear import LAYER, Layer
from .quantize import QuantizeBoth
from .registry import LIBRARY
from .scaled_gemm import ScaledGemm

_E4M3 = torch.float8_e4m3fn


class Recipe(NamedTuple):
    activations: str
    weights: str
    gradient_dtype: torch.dtype
    """One scale for a whole gradient needs e5m2's range."""


RECIPES = {
    "tensor": Recipe("tensor", "tensor", torch.float8_e5m2),
    "row": Recipe("row", "row", _E4M3),
    "block": Recipe("1x128", "128x128", _E4M3),
}


def operands_of(a: Any, b: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`scaled_gemm`'s arguments for `a @ b.T`, from each one's data and scale."""
    return a[0], b[0].t(), a[1], b[1].t()


class Fp8Linear(
    Layer,
    schema="_fp8_linear(Tensor input, Tensor weight, Tensor? bias, str recipe,"
    " bool saves_input, bool saves_weight) -> (Tensor out, Tensor? input_t,"
    " Tensor? input_scale, Tensor? weight_t, Tensor? weight_scale)",
):
    def __init__(
        self, source: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, *saves: bool
    ) -> None:
        super().__init__(source, weight, bias)
        check_choice("recipe", recipe, RECIPES)
        self.recipe, self.saves = RECIPES[recipe], saves

    def check_dtypes(self) -> None:
        """The weight is quantised from the dtype that it has, so autocast need not copy it."""
        check_tensor("input", self.source, self.device, floats_on(self.device, HALVES))
        for name, tensor in (("input", self.source), ("weight", self.weight)):
            check_tensor(name, tensor, self.device, FLOATS)

    def _by(self, method: str) -> tuple:
        """Its steps are ops of their own, each of which has the same three methods."""
        recipes = self.recipe[:2]
        x, w = (
            getattr(QuantizeBoth(matrix, _E4M3, recipe, saves), method)()
            for matrix, recipe, saves in zip(
                (as_matrix(self.source), self.weight), recipes, self.saves, strict=True
            )
        )
        options: dict[str, Any] = {
            "recipe_a": recipes[0],
            "recipe_b": recipes[1],
            "out_dtype": self.source.dtype,
        }
        product = ScaledGemm(*operands_of(x, w), self.bias, use_fast_accum=True, **options)
        return getattr(product, method)(), *x[2:], *w[2:]

    def allocate(self) -> tuple:
        return self._by("allocate")

    def reference(self) -> tuple:
        return self._by("reference")

    def launch(self) -> tuple:
        return self._by("launch")


def _fp8_linear(
    source: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "row"
) -> Tensor:
    saves = (torch.is_grad_enabled() and other.requires_grad for other in (weight, source))
    out = Fp8Linear.op(source, weight, bias, recipe, *saves)[0]
    return out.view(*source.shape[:-1], out.shape[1])


LIBRARY.define(
    f'fp8_linear({LAYER}, *, str recipe="row") -> Tensor', tags=(torch.Tag.pt2_compliant_tag,)
)
LIBRARY.impl("fp8_linear", _fp8_linear, "CompositeImplicitAutograd")
