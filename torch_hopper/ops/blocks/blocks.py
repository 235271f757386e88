"""`_project` and `_gated_mlp`, and their backward ops. The result has the residual's dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import check_choice, check_tensor, refuse, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import as_matrix
from ...runtime.op import Composed
from ...specs.gemm.kernels import FEW_ROWS
from ...specs.gemm.parts import GATED
from ..gemm.mlp import BackwardThroughActivation
from .projections import FIELDS, LAYERS, Needs, Projections, Run, gradients_schema
from .steps import GatedActivation, PairedLinearAct, joined


def _matrices(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else as_matrix(tensor) for tensor in tensors]


class _Block(Composed):
    """It allocates by itself, so that a traced graph has no guards on the choices of its steps."""

    def __init__(self, rows: Tensor) -> None:
        self.device, self.sizes = rows.device, rows.shape[:-1]
        self.rows = math.prod(self.sizes)

    def shaped(self, matrix: Tensor | None) -> Tensor | None:
        """Detached, as autograd lets nobody edit a node's output in place if it is a view."""
        return None if matrix is None else matrix.view(*self.sizes, matrix.shape[1]).detach()

    def new_input_gradient(self, grad: Tensor, layers: Projections, is_wanted: Any) -> Any:
        return grad.new_empty(*self.sizes, layers.in_features) if is_wanted else None

    def check_residual(self, residual: Tensor | None, source: Tensor, width: int) -> None:
        if residual is not None:
            dtypes = {source.dtype, torch.float32}
            check_tensor("residual", residual, self.device, dtypes, (*self.sizes, width))


class Project(
    _Block,
    schema=f"_project(Tensor input, Tensor? residual, Tensor? dropped, {LAYERS})"
    " -> (Tensor out, Tensor? low)",
):
    checkpoint = Checkpoint.SAVE

    def __init__(
        self, source: Tensor, residual: Tensor | None, dropped: Tensor | None, *layers: Any
    ) -> None:
        super().__init__(source)
        self.source, self.residual, self.dropped = source, residual, dropped
        self.layers = Projections(layers, source, source.shape[-1])
        self.check_residual(residual, source, self.layers.width)
        if residual is not None and len(self.layers.layers) > 1:
            refuse("residual", "given", "None beside several layers")

    def flops(self) -> int:
        return self.layers.flops(self.rows)

    def allocate(self) -> tuple:
        like = self.source if self.residual is None else self.residual
        return like.new_empty(*self.sizes, self.layers.width), self.layers.new_low(self.rows)

    def composed(self, run: Run) -> tuple:
        out, low = self.layers.forward(run, *_matrices(self.source, self.dropped, self.residual))
        return self.shaped(out), low


class ProjectBackward(
    _Block,
    schema="_project_backward(Tensor grad_out, Tensor? input, Tensor? dropped, Tensor? low,"
    f" int[] needs, {LAYERS})"
    f" -> (Tensor? grad_input, Tensor? grad_dropped, {gradients_schema('grad_')})",
):
    """`needs` is whether the input needs a gradient, and then `Needs`."""

    def __init__(
        self,
        grad: Tensor,
        source: Tensor | None,
        dropped: Tensor | None,
        low: Tensor | None,
        needs: Sequence[Any],
        *layers: Any,
    ) -> None:
        super().__init__(grad)
        self.grad, self.source, self.dropped, self.low = grad, source, dropped, low
        self.of_input, self.needs = needs[0], Needs(*needs[1:])
        self.layers = Projections(layers, grad, layers[0].shape[1])

    def flops(self) -> int:
        return self.layers.backward_flops(self.rows, self.of_input, self.needs)

    def _new_input_gradients(self) -> list[Any]:
        wanted = self.of_input, self.of_input and self.dropped is not None
        return [self.new_input_gradient(self.grad, self.layers, flag) for flag in wanted]

    def allocate(self) -> tuple:
        return *self._new_input_gradients(), *self.layers.new_gradients(self.needs)

    def composed(self, run: Run) -> tuple:
        layers, (grad, x, dropped) = self.layers, _matrices(self.grad, self.source, self.dropped)
        grad_low, of_inputs = layers.low_gradient(run, grad), self._new_input_gradients()
        grad_input, grad_dropped = _matrices(*of_inputs)
        if grad_input is not None:
            layers.input_gradient(run, grad_input, grad, grad_low if dropped is None else None)
        if grad_dropped is not None:
            layers.dropped_gradient(run, grad_dropped, grad_low)
        inputs = x, x if dropped is None else dropped, self.low
        gradients = layers.gradients(run, self.needs, grad, inputs, grad_low)
        return *of_inputs, *gradients


class _Mlp(_Block):
    """The gate and the other half are the first layer, or the first two. The third follows them."""

    def __init__(self, rows: Tensor, activation: str, layers: Sequence[Any]) -> None:
        super().__init__(rows)
        check_choice("activation", activation, GATED)
        self.activation = activation
        self.inner = Projections(layers[: 2 * FIELDS], rows, layers[0].shape[-1])
        self.outer = Projections(layers[2 * FIELDS :], rows, self.inner.width // 2)
        gate, *others = (layer.weight for layer in self.inner.layers)
        if self.inner.width % 2 or any(other.shape != gate.shape for other in others):
            refuse_shape("the gate's weight", gate, "that of one of two equal halves, or of both")


class GatedMlp(
    _Mlp,
    schema=f"_gated_mlp(Tensor input, Tensor? residual, str activation, bool saves, {LAYERS})"
    " -> (Tensor out, Tensor? preact, Tensor? inner_low, Tensor? outer_low)",
):
    checkpoint = Checkpoint.SAVE

    def __init__(
        self, source: Tensor, residual: Tensor | None, activation: str, saves: bool, *layers: Any
    ) -> None:
        super().__init__(source, activation, layers)
        self.source, self.residual, self.saves = source, residual, saves
        check_tensor(
            "input", source, self.device, [source.dtype], (*self.sizes, layers[0].shape[1])
        )
        self.check_residual(residual, source, self.outer.width)

    def flops(self) -> int:
        return self.inner.flops(self.rows) + self.outer.flops(self.rows)

    def allocate(self) -> tuple:
        like = self.source if self.residual is None else self.residual
        preact = self.source.new_empty(self.rows, self.inner.width) if self.saves else None
        lows = self.inner.new_low(self.rows), self.outer.new_low(self.rows)
        return like.new_empty(*self.sizes, self.outer.width), preact, *lows

    def _activates_in_gemm(self) -> bool:
        """That GEMM is slower than the one for few rows. A second adapter starts at a vector."""
        first, *others = self.inner.layers
        ranks = {0 if x.down is None else len(x.down) for x in self.inner.layers}
        are_alike = len(ranks) == 1 and all(
            (x.bias is None) == (first.bias is None) and min(ranks) % 8 == 0 for x in others
        )
        return are_alike and self.rows > FEW_ROWS

    def composed(self, run: Run) -> tuple:
        x, residual = _matrices(self.source, self.residual)
        if self._activates_in_gemm():
            weights, biases, _, ups, _ = map(list, zip(*self.inner.layers, strict=True))
            bias = None if biases[0] is None else joined(biases, biases[0].dtype)
            weights, inner_low = list(map(self.inner.narrowed, weights)), self.inner.low(run, x)
            term = [] if inner_low is None else [inner_low, *map(self.inner.narrowed, ups)]
            step = PairedLinearAct(x, weights, bias, self.activation, self.saves, term)
            hidden, preact = run(step)
        else:
            preact, inner_low = self.inner.forward(run, x)
            hidden = run(GatedActivation(preact, self.activation))
        out, outer_low = self.outer.forward(run, hidden, residual=residual)
        return self.shaped(out), preact if self.saves else None, inner_low, outer_low


class GatedMlpBackward(
    _Mlp,
    schema="_gated_mlp_backward(Tensor grad_out, Tensor? input, Tensor preact, Tensor? inner_low,"
    f" Tensor? outer_low, str activation, int[] needs, {LAYERS})"
    f" -> (Tensor? grad_input, {gradients_schema('inner_')}, {gradients_schema('outer_')})",
):
    """`needs` is whether the input needs a gradient, and then the inner and the outer `Needs`."""

    def __init__(
        self,
        grad: Tensor,
        source: Tensor | None,
        preact: Tensor,
        inner_low: Tensor | None,
        outer_low: Tensor | None,
        activation: str,
        needs: Sequence[Any],
        *layers: Any,
    ) -> None:
        super().__init__(grad, activation, layers)
        self.grad, self.source, self.preact = grad, source, preact
        self.lows = inner_low, outer_low
        self.of_input, self.needs = needs[0], (Needs(*needs[1:4]), Needs(*needs[4:]))

    def flops(self) -> int:
        inner = self.inner.backward_flops(self.rows, self.of_input, self.needs[0])
        return inner + self.outer.backward_flops(self.rows, True, self.needs[1])

    def allocate(self) -> tuple:
        return (
            self.new_input_gradient(self.grad, self.inner, self.of_input),
            *self.inner.new_gradients(self.needs[0]),
            *self.outer.new_gradients(self.needs[1]),
        )

    def composed(self, run: Run) -> tuple:
        grad, x = _matrices(self.grad, self.source)
        grad_low = self.outer.low_gradient(run, grad)
        weight = self.outer.narrowed(self.outer.layers[0].weight)
        term = self.outer.term(grad_low, 0, is_backward=True)
        parts = run(BackwardThroughActivation(grad, weight, self.preact, self.activation, term))
        grad_preact, hidden = parts[:, :2].flatten(1), parts[:, 2]
        outer = self.outer.gradients(
            run, self.needs[1], grad, (hidden, hidden, self.lows[1]), grad_low
        )
        grad_low = self.inner.low_gradient(run, grad_preact)
        inner = self.inner.gradients(
            run, self.needs[0], grad_preact, (x, x, self.lows[0]), grad_low
        )
        grad_input = self.new_input_gradient(grad, self.inner, self.of_input)
        if grad_input is not None:
            self.inner.input_gradient(run, as_matrix(grad_input), grad_preact, grad_low)
        return grad_input, *inner, *outer
