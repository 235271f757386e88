"""`fp8_linear`, which is a private op that also returns what its backward needs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import are_transforms_active
from ...runtime.autocast import Autocast
from ...runtime.checks import FLOATS, HALVES, check_choice, check_tensor, floats_on
from ...runtime.declarations import Checkpoint, Composite
from ...runtime.launching import as_matrix
from ...runtime.op import Call, Composed
from ..quantize.activation import QuantizeActivation
from ..quantize.quantize import QuantizeBoth, QuantizeJoined
from .gemm import check_addend
from .linear import LAYER, Layer
from .scaled import ScaledGemm, ScaledGemmWithAddend

_E4M3 = torch.float8_e4m3fn
_SAVED = "Tensor? input_t, Tensor? input_scale, Tensor? weight_t, Tensor? weight_scale"


class Recipe(NamedTuple):
    activations: str
    weights: str
    gradient_dtype: torch.dtype
    """One scale for a whole gradient needs e5m2's range."""
    saved_inputs: str
    """The transposed input's recipe. A scale for each column slows the weight's gradient."""


RECIPES = {
    "tensor": Recipe("tensor", "tensor", torch.float8_e5m2, "tensor"),
    "row": Recipe("row", "row", _E4M3, "row"),
    "block": Recipe("1x128", "128x128", _E4M3, "1x128"),
    "tile": Recipe("1x128", "128x128", _E4M3, "128x128"),
}


def operands_of(a: Any, b: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`scaled_gemm`'s arguments for `a @ b.T`, from each one's data and scale."""
    return a[0], b[0].t(), a[1], b[1].t()


class Fp8Linear(
    Layer,
    Composed,
    schema="_fp8_linear(Tensor input, Tensor weight, Tensor? bias, str recipe,"
    " bool saves_input, bool saves_weight, bool use_fast_accum=False,"
    " Tensor? second_weight=None, Tensor? third_weight=None, Tensor? residual=None)"
    f" -> (Tensor out, {_SAVED})",
):
    """The weights act as one, concatenated. The bias has an element for each row of all.

    The output is a matrix. So is the residual, whose dtype it takes.
    """

    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: str,
        saves_input: bool,
        saves_weight: bool,
        use_fast_accum: bool = False,
        second_weight: Tensor | None = None,
        third_weight: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        super().__init__(source, weight, None)
        further, self.residual = (second_weight, third_weight), residual
        self.weights, self.bias = [weight, *(piece for piece in further if piece is not None)], bias
        for piece in self.weights[1:]:
            check_tensor(
                "weight", piece, self.device, [weight.dtype], (piece.shape[0], weight.shape[1])
            )
            self.width = self.width + piece.shape[0]
        check_addend("bias", bias, source, (self.width,))
        if residual is not None:
            dtypes, shape = {source.dtype, torch.float32}, (math.prod(self.sizes), self.width)
            check_tensor("residual", residual, self.device, dtypes, shape)
        check_choice("recipe", recipe, RECIPES)
        self.recipe, self.saves = RECIPES[recipe], (saves_input, saves_weight)
        self.is_fast = use_fast_accum

    def check_dtypes(self) -> None:
        """The weight is quantised from the dtype that it has, so autocast need not copy it."""
        check_tensor("input", self.source, self.device, floats_on(self.device, HALVES))
        for name, tensor in (("input", self.source), ("weight", self.weight)):
            check_tensor(name, tensor, self.device, FLOATS)

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        product, saved = self.product(run(self.quantizer()), run)
        return run(product), *saved

    @property
    def of_input(self) -> tuple:
        """The options with which the input is quantised."""
        return _E4M3, self.recipe.activations, self.saves[0], self.recipe.saved_inputs

    def quantizer(self) -> Call:
        return QuantizeBoth(as_matrix(self.source), *self.of_input)

    def product(self, x: Any, run: Callable[[Call], Any]) -> tuple[ScaledGemm, tuple]:
        """The last step and what is saved, from the input's data, scales and their transposes."""
        recipes = self.recipe[:2]
        w = run(QuantizeJoined(self.weights, _E4M3, self.recipe.weights, self.saves[1]))
        options: dict[str, Any] = {
            "recipe_a": recipes[0],
            "recipe_b": recipes[1],
            "out_dtype": (self.source if self.residual is None else self.residual).dtype,
            "use_fast_accum": self.is_fast,
        }
        step: Any = (
            ScaledGemm if self.residual is None else partial(ScaledGemmWithAddend, self.residual)
        )
        return step(*operands_of(x, w), self.bias, **options), (*x[2:], *w[2:])


class Fp8LinearBackward(
    Composed,
    schema=f"_fp8_linear_backward(Tensor grad_out, {_SAVED}, str recipe, ScalarType? input_dtype,"
    ' ScalarType? weight_dtype, Tensor? preact=None, str activation="none")'
    " -> (Tensor? grad_input, Tensor? grad_weight)",
):
    """A dtype asks for that gradient.

    Only exported programs of earlier releases give `preact`. `grad_out` is then its activation's.
    """

    def __init__(
        self,
        grad_out: Tensor,
        input_t: Tensor | None,
        input_scale: Tensor | None,
        weight_t: Tensor | None,
        weight_scale: Tensor | None,
        recipe: str,
        input_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
        preact: Tensor | None = None,
        activation: str = "none",
    ) -> None:
        self.grad_out, self.device, self.recipe = grad_out, grad_out.device, RECIPES[recipe]
        self.saved_input, self.saved_weight = (input_t, input_scale), (weight_t, weight_scale)
        self.dtypes, self.preact, self.activation = (input_dtype, weight_dtype), preact, activation

    def flops(self) -> int:
        rows, width = (self.grad_out if self.preact is None else self.preact).shape
        factors = zip(self.dtypes, (self.saved_weight, self.saved_input), strict=True)
        in_features = (x.shape[0] for dtype, (x, _) in factors if dtype and x is not None)
        return 2 * rows * width * sum(in_features)

    @property
    def of_gradient(self) -> tuple:
        """The options with which the output's gradient is quantised."""
        recipe = self.recipe.activations
        return self.recipe.gradient_dtype, recipe, self.dtypes[1] is not None, recipe

    def quantizer(self) -> Call:
        if self.preact is None:
            return QuantizeBoth(self.grad_out, *self.of_gradient)
        return QuantizeActivation(self.preact, self.grad_out, self.activation, *self.of_gradient)

    def products(self, grad: Any) -> list[Any]:
        """The step of each gradient that is wanted, from the quantised one of the output."""

        def product(step: Any, left: Any, right: Any, right_recipe: str, dtype: Any) -> Call:
            if right[0] is None:
                raise RuntimeError(
                    "torch_hopper: this fp8 layer was traced without gradients, and saved nothing"
                )
            recipes = {"recipe_a": self.recipe.activations, "recipe_b": right_recipe}
            return step(*operands_of(left, right), **recipes, out_dtype=dtype)

        of_input = ScaledGemm, grad, self.saved_weight, self.recipe.weights
        accumulating = partial(ScaledGemmWithAddend, None)
        of_weight = accumulating, grad[2:], self.saved_input, self.recipe.saved_inputs
        pairs = zip((of_input, of_weight), self.dtypes, strict=True)
        return [dtype and product(*factors, dtype) for factors, dtype in pairs]

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        return tuple(step and run(step) for step in self.products(run(self.quantizer())))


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
    # Fast sums can lose 2% beyond a K of 128, and up to there they are no faster.
    return joined_fp8_linear(source, [weight], bias, recipe, bool(use_fast_accum))


def joined_fp8_linear(
    source: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    recipe: str,
    is_fast: bool,
    residual: Tensor | None = None,
) -> Tensor:
    """For up to three weights of one dtype, as if they were concatenated."""
    saves = saves_of(*weights), saves_of(source)
    last = (
        [*weights[1:]] if residual is None else [*[*weights, None, None][1:3], as_matrix(residual)]
    )
    out = Fp8Linear.op(source, weights[0], bias, recipe, *saves, is_fast, *last)[0]
    return out.view(*source.shape[:-1], out.shape[1])


class PublicFp8Linear(
    Composite,
    schema=f'fp8_linear({LAYER}, *, str recipe="row", bool? use_fast_accum=None) -> Tensor',
):
    autocast = Autocast(("input",))
    decompose = fp8_linear
