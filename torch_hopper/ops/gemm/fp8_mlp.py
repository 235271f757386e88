"""`mlp` in fp8: two layers as in `fp8_linear`, with no 16-bit activation between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.autocast import Autocast
from ...runtime.checks import check_choice, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import as_matrix, pad_hidden
from ...runtime.op import Call, Composed
from ...specs.gemm.parts import GATED, UNGATED
from .fp8_linear import Fp8Linear, Fp8LinearBackward, saves_of
from .quantizing import ActivatedProduct, DifferentiatedProduct

_SAVED = ", ".join(["Tensor?"] * 8)


class Fp8Mlp(
    Composed,
    schema="_fp8_mlp(Tensor input, Tensor weight_in, Tensor weight_out, Tensor? bias_in,"
    " Tensor? bias_out, str activation, str recipe, bool saves_inputs, bool saves_weights,"
    f" Tensor? second_half=None, Tensor? residual=None) -> (Tensor, Tensor, {_SAVED})",
):
    """Gives the output, the activation's input, and what `_fp8_linear` saves of each layer.

    With a `second_half`, `weight_in` is only the gate's.
    """

    autocast = Autocast(("input",))
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        weight_in: Tensor,
        weight_out: Tensor,
        bias_in: Tensor | None,
        bias_out: Tensor | None,
        activation: str,
        recipe: str,
        saves_inputs: bool,
        saves_weights: bool,
        second_half: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        saves = saves_inputs, saves_weights
        self.first = Fp8Linear(source, weight_in, bias_in, recipe, *saves, False, second_half)
        self.device, self.activation = source.device, activation
        # Only its shape and dtype count.
        width = self.first.width // (1 + (activation in GATED))
        hidden = source.new_empty(()).expand(*self.first.sizes, width)
        self.second = Fp8Linear(hidden, weight_out, bias_out, recipe, *saves, residual=residual)

    def flops(self) -> int:
        return self.first.flops() + self.second.flops()

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        product, saved = self.first.product(run(self.first.quantizer()), run)
        preact, *hidden = run(ActivatedProduct(product, self.activation, *self.first.of_input))
        product, more = self.second.product(hidden, run)
        return run(product), preact, *saved, *more


class Fp8MlpBackward(
    Composed,
    schema="_fp8_mlp_backward(Tensor grad_out, Tensor preact,"
    f" {', '.join(f'Tensor? saved{i}' for i in range(8))}, str activation, str recipe,"
    " ScalarType? input_dtype, ScalarType? weight_in_dtype, ScalarType? weight_out_dtype)"
    " -> (Tensor? grad_input, Tensor? grad_weight_in, Tensor? grad_weight_out)",
):
    """A dtype asks for that gradient, as in `_fp8_linear_backward`."""

    def __init__(self, grad: Tensor, preact: Tensor, *rest: Any) -> None:
        *saved, self.activation, recipe, of_input, of_weight_in, of_weight_out = rest
        self.preact, self.device = preact, grad.device
        # As the first layer's `grad_out`, `preact` gives only a shape.
        first: tuple = preact, *saved[:4], recipe, of_input, of_weight_in
        second: tuple = grad, *saved[4:], recipe, preact.dtype, of_weight_out
        self.first, self.second = Fp8LinearBackward(*first), Fp8LinearBackward(*second)

    def flops(self) -> int:
        return self.first.flops() + self.second.flops()

    def composed(self, run: Callable[[Call], Any]) -> tuple:
        product, of_weight = self.second.products(run(self.second.quantizer()))
        grad_weight_out, options = of_weight and run(of_weight), self.first.of_gradient
        grad = run(DifferentiatedProduct(self.preact, product, self.activation, *options))
        return *(step and run(step) for step in self.first.products(grad)), grad_weight_out


def fp8_mlp(
    source: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    activation: str,
    recipe: str,
    second_half: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    check_choice("activation", activation, (*UNGATED, *GATED))
    halves = 1 + (activation in GATED)
    if weight_out.dim() != 2:
        refuse_shape("weight_out", weight_out, "[out_features, hidden]")
    rows = weight_out.shape[1] * (halves if second_half is None else 1)
    if weight_in.dim() != 2 or weight_in.shape[0] != rows:
        refuse_shape("weight_in", weight_in, f"[{rows}, in_features]")
    if more := -weight_out.shape[1] % 8:
        if second_half is not None:
            weight_in, second_half = torch.cat([weight_in, second_half]), None
        weight_in, weight_out = (
            pad_hidden(weight_in, 0, halves, more),
            pad_hidden(weight_out, 1, 1, more),
        )
        bias_in = None if bias_in is None else pad_hidden(bias_in, 0, halves, more)
    tensors = source, weight_in, weight_out, bias_in, bias_out
    saves = saves_of(weight_in, weight_out, second_half), saves_of(*tensors, second_half)
    residual = None if residual is None else as_matrix(residual)
    out = Fp8Mlp.op(*tensors, activation, recipe, *saves, second_half, residual)[0]
    return out.view(*source.shape[:-1], out.shape[1])
