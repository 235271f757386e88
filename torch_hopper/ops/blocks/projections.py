"""Linear layers that share an input, each perhaps with a low-rank adapter.

Their outputs lie side by side in one matrix, and so do the adapters' inner activations, `low`,
which include their scales. Parameters may be wider than the input. They are then rounded for the
GEMMs, as autocast would round them, and get gradients of their own dtype.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import FLOATS, HALVES, check_tensor, floats_on, refuse_shape
from ...runtime.op import Call
from ..gemm.gemm import Gemm
from .steps import AdapterGradients, GemmInto, joined

SLOTS = 3
LAYERS = ", ".join(
    f"Tensor? weight{i}, Tensor? bias{i}, Tensor? down{i}, Tensor? up{i}, float scale{i}"
    for i in range(SLOTS)
)
"""The last arguments of a block's op."""
Run = Callable[[Call], Any]


class Layer(NamedTuple):
    """`x @ weight.T + bias + scale * (x @ down.T) @ up.T`. An empty slot has no weight."""

    weight: Any = None
    bias: Any = None
    down: Any = None
    up: Any = None
    scale: float = 1.0


FIELDS = len(Layer._fields)


class Needs(NamedTuple):
    """Which gradients to compute. Each counts for all the layers."""

    weights: bool
    biases: bool
    adapters: bool


class Gradients(NamedTuple):
    """The first three hold those of all the layers that have such a parameter, joined."""

    weights: Tensor | None = None
    biases: Tensor | None = None
    downs: Tensor | None = None
    up0: Tensor | None = None
    up1: Tensor | None = None
    up2: Tensor | None = None


def gradients_schema(prefix: str) -> str:
    return ", ".join(f"Tensor? {prefix}{name}" for name in Gradients._fields)


def layers_of(args: Sequence[Any]) -> list[Layer]:
    """Those that are present."""
    slots = (args[first : first + FIELDS] for first in range(0, len(args), FIELDS))
    return [Layer(*slot) for slot in slots if slot[0] is not None]


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


class Projections:
    """Its methods take and give matrices. `run` gives a step's reference, or launches it."""

    def __init__(self, args: Sequence[Any], like: Tensor, in_features: int) -> None:
        self.layers, self.dtype, self._like = layers_of(args), like.dtype, like
        self.in_features, device = in_features, like.device
        check_tensor("input", like, device, floats_on(device, HALVES))
        for layer in self.layers:
            if layer.weight.dim() != 2 or layer.weight.shape[1] != in_features:
                refuse_shape("weight", layer.weight, f"[out_features, {in_features}]")
            width, rank = layer.weight.shape[0], 0 if layer.down is None else layer.down.shape[0]
            shapes = None, (width,), (rank, in_features), (width, rank)
            for name, tensor, shape in zip(Layer._fields, layer[:4], shapes, strict=False):
                if tensor is not None:
                    check_tensor(name, tensor, device, floats_on(device, FLOATS), shape)
        self._columns = _spans([layer.weight.shape[0] for layer in self.layers])
        self._ranks = _spans([0 if x.down is None else x.down.shape[0] for x in self.layers])
        self.width, self.rank = sum(self._columns[-1]), sum(self._ranks[-1])

    def flops(self, rows: int, of_weights: int = 1, of_adapters: int = 1) -> int:
        """For so many GEMMs with each weight, and with each of an adapter's matrices."""
        adapters = sum(x.down.numel() + x.up.numel() for x in self.layers if x.down is not None)
        return 2 * rows * (of_weights * self.width * self.in_features + of_adapters * adapters)

    def backward_flops(self, rows: int, of_input: bool, needs: Needs) -> int:
        return self.flops(rows, of_input + needs.weights, of_input + needs.adapters)

    def narrowed(self, parameter: Tensor) -> Tensor:
        return joined([parameter], self.dtype)

    def _joined(self, name: str) -> Tensor:
        parameters = (getattr(layer, name) for layer in self.layers)
        return joined([own for own in parameters if own is not None], self.dtype)

    def _own(self, matrix: Any, spans: list[tuple[int, int]], index: int) -> Tensor:
        return matrix if len(self.layers) == 1 else matrix.narrow(1, *spans[index])

    def new_low(self, rows: int) -> Tensor | None:
        return self._like.new_empty(rows, self.rank) if self.rank else None

    def low(self, run: Run, x: Tensor) -> Tensor | None:
        adapted = {i: layer for i, layer in enumerate(self.layers) if layer.down is not None}
        out, scales = self.new_low(x.shape[0]), {layer.scale for layer in adapted.values()}
        if out is not None and len(scales) == 1:
            run(GemmInto(out, x, self._joined("down").T, alpha=scales.pop()))
            return out
        for index, layer in adapted.items():
            target = self._own(out, self._ranks, index)
            run(GemmInto(target, x, self.narrowed(layer.down).T, alpha=layer.scale))
        return out

    def term(self, low: Tensor | None, index: int, is_backward: bool = False) -> list[Tensor]:
        """What a layer's adapter adds to its output, or from `low`'s gradient to its input's."""
        layer = self.layers[index]
        if low is None or layer.up is None:
            return []
        thin = self.narrowed(layer.down).T if is_backward else self.narrowed(layer.up)
        return [self._own(low, self._ranks, index), thin]

    def forward(
        self, run: Run, x: Tensor, dropped: Tensor | None = None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs and `low`. Adapters read `dropped`, if given. A residual needs one layer."""
        low = self.low(run, x if dropped is None else dropped)
        like = x if residual is None else residual
        if low is None and len(self.layers) == 1:  # which needs no copy at any width
            weight, bias, *_ = self.layers[0]
            return run(Gemm(x, self.narrowed(weight).T, bias, residual, out_dtype=like.dtype)), None
        out = like.new_empty(x.shape[0], self.width)
        for index, layer in enumerate(self.layers):
            tensors = x, self.narrowed(layer.weight).T, layer.bias, residual
            target = self._own(out, self._columns, index)
            run(GemmInto(target, *tensors, low_rank=self.term(low, index)))
        return out, low

    def low_gradient(self, run: Run, grad: Tensor) -> Tensor | None:
        """Of `low` before its scale."""
        out = self.new_low(grad.shape[0])
        for index, layer in enumerate(self.layers):
            if layer.up is not None:
                factors = self._own(grad, self._columns, index), self.narrowed(layer.up)
                run(GemmInto(self._own(out, self._ranks, index), *factors, alpha=layer.scale))
        return out

    def input_gradient(self, run: Run, out: Tensor, grad: Tensor, grad_low: Tensor | None) -> None:
        # Each further GEMM reads and writes `out` again, which may cost more than joining weights.
        if grad_low is None and self.width < grad.shape[0] * (len(self.layers) - 1):
            return run(GemmInto(out, grad, self._joined("weight")))
        for index, layer in enumerate(self.layers):
            factors = self._own(grad, self._columns, index), self.narrowed(layer.weight)
            term = self.term(grad_low, index, is_backward=True)
            run(GemmInto(out, *factors, addend=out if index else None, low_rank=term))

    def dropped_gradient(self, run: Run, out: Tensor, grad_low: Any) -> None:
        run(GemmInto(out, grad_low, self._joined("down")))

    def _gradient_dtype(self, parameter: Tensor) -> torch.dtype:
        return self.dtype if parameter.dtype == self.dtype else torch.float32

    def new_gradients(self, needs: Needs) -> Gradients:
        def new(wanted: bool, parameters: Sequence[Tensor | None]) -> Tensor | None:
            present = [parameter for parameter in parameters if parameter is not None]
            if not (wanted and present):
                return None
            shape = sum(parameter.shape[0] for parameter in present), *present[0].shape[1:]
            return self._like.new_empty(shape, dtype=self._gradient_dtype(present[0]))

        weights, biases, downs, ups, _ = zip(*self.layers, strict=True)
        whole = new(needs.weights, weights), new(needs.biases, biases), new(needs.adapters, downs)
        return Gradients(*whole, *(new(needs.adapters, [up]) for up in ups))

    def gradients(
        self, run: Run, needs: Needs, grad: Tensor, inputs: Sequence[Any], grad_low: Any
    ) -> Gradients:
        """`inputs` is the layers' input, the adapters' input, and `low`."""
        (x, dropped, low), out, first = inputs, self.new_gradients(needs), 0
        if out.weights is not None:
            run(GemmInto(out.weights, grad.T, x))
        if out.downs is not None:
            steps = [GemmInto(out.downs, grad_low.T, dropped)]
            for index, target in enumerate(out[3:]):
                if target is not None:
                    own = self._own(grad, self._columns, index).T
                    steps.append(GemmInto(target, own, self._own(low, self._ranks, index)))
            run(AdapterGradients(steps))
        for index, layer in enumerate(self.layers):
            if out.biases is not None and layer.bias is not None:
                target = out.biases.narrow(0, first, layer.bias.shape[0])
                torch.sum(self._own(grad, self._columns, index), 0, dtype=target.dtype, out=target)
                first += layer.bias.shape[0]
        return out
