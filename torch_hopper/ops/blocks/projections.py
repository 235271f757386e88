"""Linear layers that share an input, each perhaps with a low-rank adapter.

Their outputs lie side by side in one matrix, and so do the adapters' inner activations, `low`,
which include their scales. Parameters may be wider than the input. They are then rounded for the
GEMMs, as autocast would round them, and get gradients of their own dtype.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import FLOATS, HALVES, check_tensor, floats_on, refuse_shape
from ...runtime.hardware import gpu_of
from ...runtime.op import Call
from ...specs.dropout import keep_scale
from ...specs.gemm.stacked import prefers_stack
from ..gemm.gemm import Gemm
from ..gemm.matrices import is_column_major
from ..quantized.launch import plan_for
from ..quantized.steps import QuantizedInto, Widen
from ..quantized.weights import Quantized
from .passes import Dropout, Dropped, DroppedBackward, Joined
from .stacked import StackedGemm
from .steps import AdapterGradients, GemmInto, WeightGradient

SLOTS = 3
LAYERS = ", ".join(
    f"Tensor? weight{i}, Tensor? bias{i}, Tensor? down{i}, Tensor? up{i}, float scale{i}"
    for i in range(SLOTS)
)
"""The last arguments of a block's op, but for `DROPOUT`."""
DROPOUT = "Tensor? dropout_seed=None, *, float dropout_p=0.0"
"""Of the input of every adapter."""
Run = Callable[[Call], Any]


class Layer(NamedTuple):
    """`x @ weight.T + bias + scale * (x @ down.T) @ up.T`. An empty slot has no weight.

    The weights of an op's layers are all tensors, or all `Quantized`.
    """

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
    """The first three hold those of the layers, joined. `biases` has room for absent ones too."""

    weights: Tensor | None = None
    biases: Tensor | None = None
    downs: Tensor | None = None
    up0: Tensor | None = None
    up1: Tensor | None = None
    up2: Tensor | None = None

    @property
    def ups(self) -> tuple[Any, ...]:
        return self.up0, self.up1, self.up2


def gradients_schema(prefix: str) -> str:
    return ", ".join(f"Tensor? {prefix}{name}" for name in Gradients._fields)


def without_dropout(args: Sequence[Any], probability: float) -> tuple[tuple, Dropout | None]:
    """Parts the arguments of `LAYERS` from those of `DROPOUT`."""
    layers, (seed, *_) = tuple(args[: SLOTS * FIELDS]), (*args[SLOTS * FIELDS :], None)
    return layers, Dropout(seed, probability) if seed is not None and probability else None


def layers_of(args: Sequence[Any]) -> list[Layer]:
    """Those that are present."""
    slots = (args[first : first + FIELDS] for first in range(0, len(args), FIELDS))
    return [Layer(*slot) for slot in slots if slot[0] is not None]


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


class Projections:
    """Its methods take and give matrices. `run` gives a step's reference, or launches it."""

    def __init__(
        self, args: Sequence[Any], like: Tensor, in_features: int, dropout: Dropout | None = None
    ) -> None:
        self.layers, self.dtype, self._like = layers_of(args), like.dtype, like
        self._adapted = [index for index, x in enumerate(self.layers) if x.down is not None]
        self.dropout = dropout if self._adapted else None
        if self.dropout:
            factor = keep_scale(self.dropout.probability)
            self.layers = [layer._replace(scale=layer.scale * factor) for layer in self.layers]
        self._adapters: tuple[Tensor, dict[int, Tensor]] | None = None
        self.in_features, device = in_features, like.device
        check_tensor("input", like, device, floats_on(device, HALVES))
        for layer in self.layers:
            if layer.weight.dim() != 2 or layer.weight.shape[1] != in_features:
                refuse_shape("weight", layer.weight, f"[out_features, {in_features}]")
            width, rank = layer.weight.shape[0], 0 if layer.down is None else layer.down.shape[0]
            shapes = None, (width,), (rank, in_features), (width, rank)
            for name, tensor, shape in zip(Layer._fields, layer[:4], shapes, strict=False):
                if isinstance(tensor, Tensor):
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

    def joined(self, run: Run, parameters: Sequence[Any]) -> Tensor:
        """Along their rows, in the input's dtype."""
        first = parameters[0]
        if isinstance(first, Quantized):
            return run(Widen(parameters, self.dtype))
        if len(parameters) == 1 and first.dtype == self.dtype:
            return first
        return run(Joined(parameters, self.dtype)).view(sum(map(len, parameters)), *first.shape[1:])

    def weight(self, run: Run, index: int) -> Tensor:
        return self.joined(run, [self.layers[index].weight])

    def bias(self, run: Run) -> Tensor | None:
        """One for all the layers, which each have one or none does."""
        biases = [layer.bias for layer in self.layers if layer.bias is not None]
        return run(Joined(biases, biases[0].dtype)) if biases[1:] else next(iter(biases), None)

    def plans_in_registers(self, rows: int) -> list[Any]:
        """For each layer, if all have quantised weights that are best widened by their GEMMs."""
        weights = [layer.weight for layer in self.layers if isinstance(layer.weight, Quantized)]
        plans = [plan_for(rows, self.dtype, weight) for weight in weights]
        return plans if all(plans) else []

    def _rounded_adapters(self, run: Run) -> tuple[Tensor, dict[int, Tensor]]:
        """The joined downs, and each layer's up. One launch rounds them all."""
        if self._adapters is None:
            downs = [self.layers[index].down for index in self._adapted]
            ups = [self.layers[index].up for index in self._adapted]
            if all(up.dtype == self.dtype for up in ups):
                down = self.joined(run, downs)
            else:
                shapes = (self.rank, self.in_features), *(up.shape for up in ups)
                pieces = run(Joined([*downs, *ups], self.dtype)).split(list(map(math.prod, shapes)))
                down, *ups = map(Tensor.view, pieces, shapes)
            self._adapters = down, dict(zip(self._adapted, ups, strict=True))
        return self._adapters

    def down(self, run: Run, index: int) -> Tensor:
        if (down := self.layers[index].down).dtype == self.dtype:
            return down
        return self._rounded_adapters(run)[0].narrow(0, *self._ranks[index])

    def up(self, run: Run, index: int) -> Tensor:
        up = self.layers[index].up
        return up if up.dtype == self.dtype else self._rounded_adapters(run)[1][index]

    def _columns_of(self, matrix: Any, index: int) -> Tensor:
        return matrix if len(self.layers) == 1 else matrix.narrow(1, *self._columns[index])

    def _ranks_of(self, low: Any, index: int) -> Tensor:
        return low if len(self.layers) == 1 else low.narrow(1, *self._ranks[index])

    def new_low(self, rows: int) -> Tensor | None:
        return self._like.new_empty(rows, self.rank) if self.rank else None

    def _adapter_inputs(self, run: Run, x: Tensor) -> dict[int, Tensor]:
        if self.dropout is None:
            return dict.fromkeys(self._adapted, x)
        copies = run(Dropped(x, len(self._adapted), self.dropout))
        return dict(zip(self._adapted, copies.unbind(), strict=True))

    def low(self, run: Run, x: Tensor) -> Tensor | None:
        out, scales = self.new_low(x.shape[0]), {self.layers[i].scale for i in self._adapted}
        if out is not None and len(scales) == 1 and self.dropout is None:
            run(GemmInto(out, x, self._rounded_adapters(run)[0].T, alpha=scales.pop()))
            return out
        for index, source in self._adapter_inputs(run, x).items():
            factors = source, self.down(run, index).T
            run(GemmInto(self._ranks_of(out, index), *factors, alpha=self.layers[index].scale))
        return out

    def term(self, run: Run, low: Tensor | None, index: int, is_backward: bool = False) -> list:
        """What a layer's adapter adds to its output, or from `low`'s gradient to its input's."""
        if low is None or index not in self._adapted:
            return []
        thin = self.down(run, index).T if is_backward else self.up(run, index)
        return [self._ranks_of(low, index), thin]

    def are_alike(self) -> bool:
        """Whether all have a bias or none, and adapters of one rank that each start at a vector."""
        ranks, has_bias = {rank for _, rank in self._ranks}, {x.bias is None for x in self.layers}
        return len(ranks) == len(has_bias) == 1 and all(start % 8 == 0 for start, _ in self._ranks)

    def _stacks(self, out: Tensor, is_backward: bool) -> bool:
        widths, sms = [width for _, width in self._columns], gpu_of(out.device).sms
        has_vectors = out.dtype in HALVES and out.shape[1] % 8 == 0
        return has_vectors and prefers_stack(len(out), widths, self.in_features, is_backward, sms)

    def _weights(self, run: Run) -> Sequence[Tensor]:
        weights = [layer.weight for layer in self.layers]
        if not any(isinstance(x, Tensor) and x.dtype == self.dtype for x in weights):
            return self.joined(run, weights).split([width for _, width in self._columns])
        return [self.weight(run, index) for index in range(len(self.layers))]

    def forward(
        self, run: Run, x: Tensor, dropped: Tensor | None = None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs and `low`. Adapters read `dropped`, if given. A residual needs one layer."""
        low = self.low(run, x if dropped is None else dropped)
        like = x if residual is None else residual
        if plans := self.plans_in_registers(x.shape[0]):
            out = like.new_empty(x.shape[0], self.width)
            for index, (plan, layer) in enumerate(zip(plans, self.layers, strict=True)):
                target, term = self._columns_of(out, index), self.term(run, low, index)
                run(QuantizedInto(plan, target, x, layer.weight, layer.bias, residual, term))
            return out, low
        if low is None and len(self.layers) == 1:  # which needs no copy at any width
            tensors = x, self.weight(run, 0).T, self.layers[0].bias, residual
            return run(Gemm(*tensors, out_dtype=like.dtype)), None
        out = like.new_empty(x.shape[0], self.width)
        if self.are_alike() and self._stacks(out, is_backward=False):
            bias = self.bias(run)
            term = [] if low is None else [low, *(self.up(run, i) for i in self._adapted)]
            run(StackedGemm(out, x, self._weights(run), False, bias=bias, low_rank=term))
            return out, low
        for index, layer in enumerate(self.layers):
            tensors = x, self.weight(run, index).T, layer.bias, residual
            target = self._columns_of(out, index)
            run(GemmInto(target, *tensors, low_rank=self.term(run, low, index)))
        return out, low

    def low_gradient(self, run: Run, grad: Tensor) -> Tensor | None:
        """Of `low` before its scale."""
        out = self.new_low(grad.shape[0])
        for index in self._adapted:
            factors = self._columns_of(grad, index), self.up(run, index)
            run(GemmInto(self._ranks_of(out, index), *factors, alpha=self.layers[index].scale))
        return out

    def input_gradient(self, run: Run, out: Tensor, grad: Tensor, grad_low: Tensor | None) -> None:
        addend = None
        if self.dropout:
            of_copies = out.new_empty(len(self._adapted), *out.shape)
            for index, target in zip(self._adapted, of_copies.unbind(), strict=True):
                run(GemmInto(target, self._ranks_of(grad_low, index), self.down(run, index)))
            run(DroppedBackward(out, of_copies, self.dropout))
            addend, grad_low = out, None
            del of_copies, target
        if self._stacks(out, is_backward=True):
            term = [] if grad_low is None else [grad_low, self._rounded_adapters(run)[0].T]
            return run(
                StackedGemm(out, grad, self._weights(run), True, addend=addend, low_rank=term)
            )
        # Each further GEMM reads and writes `out` again, which may cost more than joining weights.
        if grad_low is None and self.width < grad.shape[0] * (len(self.layers) - 1):
            weight = self.joined(run, [layer.weight for layer in self.layers])
            return run(GemmInto(out, grad, weight, addend=addend))
        for index in range(len(self.layers)):
            factors = self._columns_of(grad, index), self.weight(run, index)
            term = self.term(run, grad_low, index, is_backward=True)
            run(GemmInto(out, *factors, addend=out if index else addend, low_rank=term))

    def dropped_gradient(self, run: Run, out: Tensor, grad_low: Any) -> None:
        run(GemmInto(out, grad_low, self._rounded_adapters(run)[0]))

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
        of_weights, of_biases = new(needs.weights, weights), None
        if of_weights is not None and len(weights) == 1 and is_column_major(weights[0]):
            of_weights = of_weights.new_empty(of_weights.shape[::-1]).T
        if needs.biases and (present := [bias for bias in biases if bias is not None]):
            of_biases = self._like.new_empty(self.width, dtype=self._gradient_dtype(present[0]))
        whole = of_weights, of_biases, new(needs.adapters, downs)
        return Gradients(*whole, *(new(needs.adapters, [up]) for up in ups))

    def gradients(
        self, run: Run, needs: Needs, grad: Tensor, inputs: Sequence[Any], grad_low: Any
    ) -> Gradients:
        """`inputs` is the layers' input, the adapters' input, and `low`."""
        (x, dropped, low), out = inputs, self.new_gradients(needs)
        if out.weights is not None:
            run(WeightGradient(out.weights, grad, x, out.biases))
        elif out.biases is not None:
            torch.sum(grad, 0, dtype=out.biases.dtype, out=out.biases)
        if out.downs is not None:
            steps = [GemmInto(out.downs, grad_low.T, dropped)]
            if self.dropout:
                steps = [
                    GemmInto(out.downs.narrow(0, *self._ranks[i]), self._ranks_of(grad_low, i).T, y)
                    for i, y in self._adapter_inputs(run, dropped).items()
                ]
            for index in self._adapted:
                factors = self._columns_of(grad, index).T, self._ranks_of(low, index)
                steps.append(GemmInto(out.ups[index], *factors))
            run(AdapterGradients(steps))
        return out
