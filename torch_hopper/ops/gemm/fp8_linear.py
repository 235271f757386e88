"""`fp8_linear`, which is a private op that also returns what its backward needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import are_transforms_active
from ..checks import FLOATS, HALVES, check_choice, check_tensor, floats_on
from ..launching import as_matrix
from ..quantize.quantize import QuantizeBoth
from ..registry import LIBRARY, Call, Composed
from .linear import LAYER, Layer
from .scaled import ScaledGemm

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
    Composed,
    schema="_fp8_linear(Tensor input, Tensor weight, Tensor? bias, str recipe,"
    " bool saves_input, bool saves_weight, bool use_fast_accum=False)"
    " -> (Tensor out, Tensor? input_t,"
    " Tensor? input_scale, Tensor? weight_t, Tensor? weight_scale)",
):
    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: str,
        saves_input: bool,
        saves_weight: bool,
        use_fast_accum: bool = False,
    ) -> None:
        super().__init__(source, weight, bias)
        check_choice("recipe", recipe, RECIPES)
        self.recipe, self.saves = RECIPES[recipe], (saves_input, saves_weight)
        self.is_fast = use_fast_accum

    def check_dtypes(self) -> None:
        """The weight is quantised from the dtype that it has, so autocast need not copy it."""
        check_tensor("input", self.source, self.device, floats_on(self.device, HALVES))
        for name, tensor in (("input", self.source), ("weight", self.weight)):
            check_tensor(name, tensor, self.device, FLOATS)

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        step = QuantizeBoth(as_matrix(self.source), _E4M3, self.recipe.activations, self.saves[0])
        return self.of_quantized(run(step), run)

    def of_quantized(self, x: Any, run: Callable[[Call], Any]) -> tuple:
        """The outputs, from the input's data, scales and their transposes."""
        recipes = self.recipe[:2]
        w = run(QuantizeBoth(self.weight, _E4M3, self.recipe.weights, self.saves[1]))
        options: dict[str, Any] = {
            "recipe_a": recipes[0],
            "recipe_b": recipes[1],
            "out_dtype": self.source.dtype,
        }
        product = ScaledGemm(*operands_of(x, w), self.bias, use_fast_accum=self.is_fast, **options)
        return run(product), *x[2:], *w[2:]


def saves_of(*others: Tensor | None) -> bool:
    """Whether one of them needs a gradient. A transform shows that only for its own level."""
    needed = are_transforms_active() or any(t is not None and t.requires_grad for t in others)
    return torch.is_grad_enabled() and needed


def fp8_linear(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str = "row",
    use_fast_accum: bool | None = None,
) -> Tensor:
    saves = saves_of(weight), saves_of(source)
    # Fast sums can lose 2% beyond a K of 128, and up to there they are no faster.
    out = Fp8Linear.op(source, weight, bias, recipe, *saves, bool(use_fast_accum))[0]
    return out.view(*source.shape[:-1], out.shape[1])


LIBRARY.define(
    f'fp8_linear({LAYER}, *, str recipe="row", bool? use_fast_accum=None) -> Tensor',
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("fp8_linear", fp8_linear, "CompositeImplicitAutograd")
