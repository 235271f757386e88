"""The ops that `moe` is made of. They take matrices whose widths are whole vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import experts as reference
from ...reference.gemm import dequantised, widened
from ...runtime.checks import check_tensor
from ...runtime.declarations import Checkpoint
from ...runtime.launching import aligned
from ...runtime.op import Call
from ..gemm.matrices import is_column_major
from ..quantize.quantize import QuantizeBatch
from ..quantize.recipes import RECIPES
from .launch import HalfSteps
from .launch_fp8 import Fp8Steps, Transposed, new_transposed
from .layer import OPTIONS, TENSORS, Layer, checked_options

TRANSPOSES = ", ".join(f"Tensor? {x}_t, Tensor? {x}_scale" for x in ("in", "out", "hidden"))
"""Under an fp8 recipe, the weights and the activation as the backward multiplies them."""
_BLOCK = RECIPES["1x128"]


class MoeCall(Call):
    steps = HalfSteps
    """Without an fp8 recipe."""

    def __init__(self, *tensors: Any, **options: Any) -> None:
        self.layer, (self.activation, self.recipe) = Layer(*tensors), checked_options(**options)
        self.layer.check(self.activation)
        self.device = self.layer.source.device

    def flops_of(self, first: int, second: int) -> int:
        """For so many GEMMs of each layer's size. Dropped slots count too."""
        layer = self.layer
        hidden = first * layer.weight_in.shape[1] + second * layer.weight_out.shape[2]
        return 2 * layer.indices.numel() * layer.source.shape[1] * hidden

    def routes(self, routing: Tensor) -> reference.Routes:
        block = RECIPES[self.recipe.activations] if self.recipe else None
        return reference.Routes(routing, self.layer.weights, block)

    def dequantized(self, narrow: Sequence[Tensor]) -> Tensor:
        assert self.recipe
        return dequantised(narrow[0], narrow[1], RECIPES[self.recipe.weights])


class Moe(
    MoeCall,
    schema=f"_moe({TENSORS.format('')}, bool saves, *, {OPTIONS})"
    f" -> (Tensor out, Tensor routing, Tensor? preact, {TRANSPOSES})",
):
    """What `preact` and the activation hold past the last expert's places is undefined."""

    checkpoint = Checkpoint.SAVE

    def __init__(self, *args: Any, **options: Any) -> None:
        *tensors, self.saves = args
        super().__init__(*tensors, **options)

    def flops(self) -> int:
        return self.flops_of(1, 1)

    def _quantized(self, run: Callable[[Call], Any]) -> tuple[list, list]:
        """Both weights' data and scales, and then the same of their transposes."""
        sides: list = [(None,) * 4] * 2
        if self.recipe:
            for index, weight in enumerate(self.layer[1:3]):
                flips = is_column_major(weight)
                lying = weight.mT if flips else weight
                both = run(
                    QuantizeBatch(
                        lying, torch.float8_e4m3fn, self.recipe.weights, self.saves or flips
                    )
                )
                sides[index] = (*both[2:], *both[:2]) if flips else both
        return [side[:2] for side in sides], [
            x if self.saves else None for side in sides for x in side[2:]
        ]

    def _new_outputs(self) -> list[Any]:
        source, (experts, inner, _) = self.layer.source, self.layer.weight_in.shape
        count = self.layer.indices.numel()
        return [
            source.new_empty(source.shape),
            source.new_empty(experts + 3 * count, dtype=torch.int32),
            source.new_empty(count, inner) if self.saves else None,
        ]

    def _new_hidden(self) -> Any:
        width = self.layer.weight_out.shape[2]
        return new_transposed(self.layer, width) if self.recipe and self.saves else (None, None)

    def allocate(self) -> tuple:
        transposes = self._quantized(lambda step: step.allocate())[1]
        return *self._new_outputs(), *transposes, *self._new_hidden()

    def reference(self) -> tuple:
        layer, (out, routing, saved) = self.layer, self._new_outputs()
        narrow, transposes = self._quantized(lambda step: step.reference())
        weight_in, weight_out = map(self.dequantized, narrow) if self.recipe else layer[1:3]
        routes = self.routes(routing.copy_(reference.sort_routes(layer.indices, len(weight_in))))
        preact = routes.linear(layer.source[routes.tokens], weight_in, layer.bias_in)
        if saved is not None:
            saved.zero_()[: len(preact)] = preact
        preact = widened(preact.to(out.dtype)) if self.recipe else preact
        rows = routes.linear(self.activation.forward(preact), weight_out, layer.bias_out, _BLOCK)
        out.copy_(routes.combine(rows * routes.weights))
        unused = (None if x is None else x.zero_() for x in self._new_hidden())
        return out, routing, saved, *transposes, *unused

    def launch(self) -> tuple:
        out, routing, saved = self._new_outputs()
        narrow, transposes = self._quantized(lambda step: step.launch())
        hidden, common = self._new_hidden(), (self.layer, self.activation, routing)
        if self.layer.indices.numel() == 0:
            out, routing = out.zero_(), routing.zero_()
        elif self.recipe:
            Fp8Steps(*common, self.recipe, narrow).forward(out, saved, hidden)
        else:
            self.steps(*common).forward(out, saved)
        return out, routing, saved, *transposes, *hidden


class MoeBackward(
    MoeCall,
    schema=f"_moe_backward({TENSORS.format('')}, Tensor routing, Tensor preact, {TRANSPOSES},"
    f" Tensor grad_out, int[] needs, *, {OPTIONS})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
):
    """Gives the gradient of each of the layer's tensors that `needs` one, in its own layout."""

    def __init__(self, *args: Any, **options: Any) -> None:
        *saved, self.grad_out, self.needs = args
        *saved, in_t, in_scale, out_t, out_scale, hidden_t, hidden_scale = saved
        *tensors, self.routing, self.preact = saved
        super().__init__(*tensors, **options)
        self.narrow, source = [(in_t, in_scale), (out_t, out_scale)], self.layer.source
        self.hidden = hidden_t, hidden_scale
        check_tensor("grad_out", self.grad_out, self.device, (source.dtype,), source.shape)

    def flops(self) -> int:
        of_input, of_weight_in, of_weight_out, *_ = self.needs
        return self.flops_of(of_input + of_weight_in, 1 + of_weight_out)

    def _new_gradient(self, like: Any, needs: int) -> Tensor | None:
        if not needs:
            return None
        if like.dim() == 3 and is_column_major(like):
            return like.new_empty(like.mT.shape).mT
        return like.new_empty(like.shape)

    def allocate(self) -> tuple:
        return tuple(map(self._new_gradient, self.layer, self.needs))

    def reference(self) -> tuple:
        layer, routes = self.layer, self.routes(self.routing)
        in_t, out_t = (
            map(self.dequantized, self.narrow) if self.recipe else (w.mT for w in layer[1:3])
        )
        grad, preact = (
            widened(self.grad_out[routes.tokens]),
            widened(self.preact[: len(routes.routes)]),
        )
        through, hidden = routes.linear(grad, out_t), self.activation.forward(preact)
        grad_preact = self.activation.backward(through * routes.weights, preact)
        dots, ones = (through * hidden).sum(1), torch.ones_like(routes.weights)
        if layer.bias_out is not None:
            experts = layer.indices.flatten()[routes.routes]
            dots += (grad * layer.bias_out[experts]).sum(1)
        gradients = (
            routes.combine(routes.linear(grad_preact, in_t, None, _BLOCK)),
            routes.outer_products(grad_preact, layer.source[routes.tokens]),
            routes.outer_products(grad * routes.weights, hidden),
            None,
            dots.new_zeros(layer.weights.numel())
            .index_copy(0, routes.routes, dots)
            .view(layer.weights.shape),
            routes.outer_products(ones, grad_preact)[:, 0],
            routes.outer_products(ones, grad * routes.weights)[:, 0],
        )
        pairs = zip(self.allocate(), gradients, strict=True)
        return tuple(None if out is None else out.copy_(gradient) for out, gradient in pairs)

    def launch(self) -> tuple:
        if self.layer.indices.numel() == 0:
            return tuple(None if out is None else out.zero_() for out in self.allocate())
        common, wanted = (self.layer, self.activation, self.routing), Layer(*self.needs)
        preact = aligned(self.preact.contiguous(), self.preact.shape[1])
        if not self.recipe:
            return self.steps(*common).backward(self.grad_out, preact, wanted)
        hidden = Transposed(*(aligned(x.contiguous(), x.shape[-1]) for x in self.hidden))
        return Fp8Steps(*common, self.recipe, self.narrow).backward(
            self.grad_out, preact, hidden, wanted
        )
