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
from ...specs.gemm.parts import GATED, UNGATED
from ..gemm.linear import ActivationBackward
from ..gemm.mlp import BackwardThroughActivation
from .projections import (
    DROPOUT,
    FIELDS,
    LAYERS,
    SLOTS,
    Needs,
    Projections,
    Run,
    gradients_schema,
    without_dropout,
)
from .steps import Activate, PairedLinearAct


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
    schema=f"_project(Tensor input, Tensor? residual, Tensor? dropped, {LAYERS}, {DROPOUT})"
    " -> (Tensor out, Tensor? low)",
):
    """Only exported programs of earlier releases give the adapters an input, `dropped`."""

    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        residual: Tensor | None,
        dropped: Tensor | None,
        *rest: Any,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__(source)
        self.source, self.residual, self.dropped = source, residual, dropped
        layers, dropout = without_dropout(rest, dropout_p)
        self.layers = Projections(layers, source, source.shape[-1], dropout)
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
    f" int[] needs, {LAYERS}, {DROPOUT})"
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
        *rest: Any,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__(grad)
        self.grad, self.source, self.dropped, self.low = grad, source, dropped, low
        self.of_input, self.needs = needs[0], Needs(*needs[1:])
        layers, dropout = without_dropout(rest, dropout_p)
        self.layers = Projections(layers, grad, layers[0].shape[1], dropout)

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
    """The first layer, or a gate's first two, make the activation's input. The third follows it."""

    def __init__(
        self, rows: Tensor, activation: str, rest: Sequence[Any], dropout_p: float
    ) -> None:
        super().__init__(rows)
        layers, dropout = without_dropout(rest, dropout_p)
        check_choice("activation", activation, (*UNGATED, *GATED))
        self.activation, halves = activation, 1 + (activation in GATED)
        self.inner = Projections(layers[: 2 * FIELDS], rows, layers[0].shape[-1], dropout)
        dropout = dropout and dropout._replace(first_stream=SLOTS)
        self.outer = Projections(layers[2 * FIELDS :], rows, self.inner.width // halves, dropout)
        gate, *others = (layer.weight for layer in self.inner.layers)
        if others and halves == 1:
            refuse("weight1", "given", f"None, as {activation} has no gate")
        if self.inner.width % halves or any(other.shape != gate.shape for other in others):
            refuse_shape("the gate's weight", gate, "that of one of two equal halves, or of both")


class GatedMlp(
    _Mlp,
    schema=f"_gated_mlp(Tensor input, Tensor? residual, str activation, bool saves, {LAYERS},"
    f" {DROPOUT}) -> (Tensor out, Tensor? preact, Tensor? inner_low, Tensor? outer_low)",
):
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        residual: Tensor | None,
        activation: str,
        saves: bool,
        *rest: Any,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__(source, activation, rest, dropout_p)
        self.source, self.residual, self.saves = source, residual, saves
        check_tensor(
            "input", source, self.device, [source.dtype], (*self.sizes, self.inner.in_features)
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
        """That GEMM is slower than the one for few rows."""
        inner, rows = self.inner, self.rows
        return inner.are_alike() and rows > FEW_ROWS and not inner.plans_in_registers(rows)

    def composed(self, run: Run) -> tuple:
        x, residual = _matrices(self.source, self.residual)
        if self._activates_in_gemm():
            inner, halves = self.inner, range(len(self.inner.layers))
            bias = inner.bias(run)
            weights, inner_low = [inner.weight(run, half) for half in halves], inner.low(run, x)
            term = [] if inner_low is None else [inner_low, *(inner.up(run, i) for i in halves)]
            step = PairedLinearAct(x, weights, bias, self.activation, self.saves, term)
            hidden, preact = run(step)
        else:
            preact, inner_low = self.inner.forward(run, x)
            hidden = run(Activate(preact, self.activation))
        out, outer_low = self.outer.forward(run, hidden, residual=residual)
        return self.shaped(out), preact if self.saves else None, inner_low, outer_low


class GatedMlpBackward(
    _Mlp,
    schema="_gated_mlp_backward(Tensor grad_out, Tensor? input, Tensor preact, Tensor? inner_low,"
    f" Tensor? outer_low, str activation, int[] needs, {LAYERS}, {DROPOUT})"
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
        *rest: Any,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__(grad, activation, rest, dropout_p)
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

    def _through_activation(self, run: Run, grad: Tensor, grad_low: Any) -> tuple[Tensor, Tensor]:
        """The gradient of `preact`, and the activation's output."""
        preact, outer = self.preact, self.outer
        if outer.dropout:  # whose share of the gradient no epilogue computes
            grad_hidden = grad.new_empty(self.rows, outer.in_features)
            outer.input_gradient(run, grad_hidden, grad, grad_low)
            grad_preact = run(ActivationBackward(grad_hidden, preact, self.activation))
            del grad_hidden
            return grad_preact, run(Activate(preact, self.activation))
        weight, term = outer.weight(run, 0), outer.term(run, grad_low, 0, is_backward=True)
        parts = run(BackwardThroughActivation(grad, weight, preact, self.activation, term))
        return parts[:, :-1].flatten(1), parts[:, -1]

    def composed(self, run: Run) -> tuple:
        grad, x = _matrices(self.grad, self.source)
        grad_low = self.outer.low_gradient(run, grad)
        grad_preact, hidden = self._through_activation(run, grad, grad_low)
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
