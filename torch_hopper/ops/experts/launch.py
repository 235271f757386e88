"""The steps of a mixture of experts on Hopper.

    forward    sort, up (activates), down, combine
    backward   through down (differentiates), the gradient of down's weight,
               through up, combine, the gradient of up's weight

The gradients of the weights are never fp8. The other GEMMs' 8-bit rows are written in sorted order,
by the kernel that quantises them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.experts import Activation
from ...specs import experts as specs
from ...specs import gemm_parts as parts
from ...specs.base import ceil_div
from ...specs.gemm_parts import DOT_COLUMNS, GATED, Matrix
from ..checks import HALVES
from ..gemm.fp8_linear import Recipe
from ..gemm.launch import Operands
from ..gemm.matrices import is_column_major, rows_of
from ..launching import aligned, dtype_name, launch
from .layer import Layer
from .routes import Routes, Rows


class _Launch:
    def __init__(
        self,
        layer: Layer,
        activation: Activation,
        recipe: Recipe | None,
        routing: Tensor,
        narrow: Sequence[Any],
    ) -> None:
        """`narrow` holds the data and the scales of each weight, as this direction takes it."""
        self.dtype = dtype_name(layer.source.dtype, HALVES)
        self.layer = layer._replace(weights=layer.weights.contiguous())
        self.activation, self.recipe, self._narrow = activation, recipe, narrow
        self.routes = Routes(routing, layer.indices)
        self.inner, self.hidden = layer.weight_in.shape[1], layer.weight_out.shape[2]

    def new_rows(self, width: int) -> Tensor:
        return self.layer.source.new_empty(self.routes.count, width)

    def halves(self, rows: Tensor | None) -> Matrix:
        return Matrix() if rows is None else rows_of(rows, 0)._replace(half_stride=2 * self.hidden)

    def wide_rows(self, tokens: Tensor) -> Rows:
        copies = specs.copies_rows(self.routes.count, self.routes.experts, self.inner)
        return self.routes.dispatch(tokens, "none") if copies else self.routes.gathered(tokens)

    def operand_rows(self, tokens: Tensor) -> Rows:
        if self.recipe:
            return self.routes.dispatch(tokens, self.recipe.activations)
        return self.wide_rows(tokens)

    def linear(
        self, rows: Rows, layer: int, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """`weight` is that of the first or the second `layer`, or its transpose."""
        out = self.new_rows(weight.shape[1]) if out is None else out
        if self.recipe:
            return self.routes.by_rows_in_fp8(rows, self._narrow[layer], bias, self.recipe[:2], out)
        operands = self.routes.by_rows(rows, weight)
        return operands.store([operands.bias(bias)], out)

    def row_kernel(
        self, kind: type[specs.ActivateRows], preact: Tensor, **more: Any
    ) -> specs.ActivateRows:
        name, interleaved, swiglu = self.activation
        more.update(routing=self.routes.routing, width=self.hidden, source=rows_of(preact, 0))
        recipe = self.recipe.activations if self.recipe else "none"
        return kind(self.dtype, recipe, name, interleaved, swiglu=swiglu, **more)


class Forward(_Launch):
    def run(self, out: Tensor, saved: Tensor | None) -> None:
        layer = self.layer
        self.routes.sort()
        is_fused = self.activation.is_plain and not (
            self.recipe or is_column_major(layer.weight_in)
        )
        up = self._up_with_activation if is_fused else self._up_then_activation
        hidden = up(self.operand_rows(layer.source), saved)
        self.routes.combine(
            self.linear(hidden, 1, layer.weight_out, layer.bias_out), layer.weights, out
        )

    def _up_with_activation(self, rows: Rows, saved: Tensor | None) -> Rows:
        name, hidden = self.activation.name, self.hidden
        operands = self.routes.by_rows(rows, self.layer.weight_in)
        bias = operands.bias(self.layer.bias_in)
        if name in GATED:
            matrix = operands.b.matrix._replace(half_stride=hidden * operands.b.matrix.stride)
            operands.b = parts.GatedLoader(self.dtype, matrix=matrix)
            operands.problem = operands.problem._replace(n=hidden)
            half_stride = hidden * (4 if bias.is_float32 else 2)
            bias = replace(bias, vectors=bias.vectors._replace(half_stride=half_stride))
        steps = bias, parts.SavePreact(matrix=self.halves(saved)), parts.Activation(name)
        return Rows(operands.store(steps, self.new_rows(hidden)))

    def _up_then_activation(self, rows: Rows, saved: Tensor | None) -> Rows:
        preact = self.linear(rows, 0, self.layer.weight_in, self.layer.bias_in, saved)
        return self.routes.written_by(self.row_kernel(specs.ActivateRows, preact), self.hidden)


class Backward(_Launch):
    def run(self, grad_out: Tensor, preact: Tensor, needs: Sequence[int]) -> tuple:
        """Of the temporaries that are as wide as the input, one exists at a time."""
        layer, wanted = self.layer, Layer(*needs)  # type: ignore[arg-type]
        results, grads = self.new_rows(self.inner + self.hidden), self.operand_rows(grad_out)
        grad_preact, hidden = map(Rows, results.split([self.inner, self.hidden], 1))
        dots, narrow = self._through_activation(
            grads, aligned(preact.contiguous(), self.inner), results
        )
        gradients: dict[str, Tensor] = {}
        if self.recipe and (wanted.weight_out or wanted.bias_out):
            grads = self.wide_rows(grad_out)
        if wanted.weight_out:
            gradients["weight_out"] = self._of_weight(layer.weight_out, grads, hidden)
        if wanted.bias_out:
            weights = layer.weights.view(-1).index_select(0, self.routes.order)
            gradients["bias_out"] = self._of_bias(layer.bias_out, weights, grads)
        del grads
        if wanted.source:
            gradients["source"] = self._of_input(narrow or grad_preact)
        if wanted.weight_in:
            rows = self.wide_rows(layer.source)
            gradients["weight_in"] = self._of_weight(layer.weight_in, grad_preact, rows)
        if wanted.bias_in:
            gradients["bias_in"] = self._of_bias(layer.bias_in, dots.new_ones(1), grad_preact)
        if wanted.weights:
            gradients["weights"] = self._of_router(dots, grad_out)
        return tuple(map(gradients.get, Layer._fields))

    def _through_activation(
        self, grads: Rows, preact: Tensor, results: Tensor
    ) -> tuple[Tensor, Rows | None]:
        """Fills `results`. Gives the shares of the router's gradient, and any 8-bit rows."""
        layer, routes = self.layer, self.routes
        is_fused = self.activation.is_plain and not self.recipe
        shares = ceil_div(self.hidden, DOT_COLUMNS) if is_fused else 1
        dots = layer.weights.new_zeros(*layer.weights.shape, shares)
        router = {"weights": layer.weights.data_ptr(), "dots": dots.data_ptr()}
        if is_fused:
            step = parts.RoutedActivationBackward(
                self.dtype,
                self.activation.name,
                matrix=self.halves(results),
                preact=self.halves(preact),
                routes=routes.routing.routes,
                **router,
            )
            routes.by_rows(grads, layer.weight_out.mT).run(step)
            return dots, None
        grad = self.linear(grads, 1, layer.weight_out.mT, None)
        matrices = {"grad": rows_of(grad, 0), "out": rows_of(results, 0)}
        spec = self.row_kernel(specs.ActivateRowsBackward, preact, **matrices, **router)
        if self.recipe:
            return dots, routes.written_by(spec, self.inner)
        launch(spec, dots.device)
        return dots, None

    def _of_input(self, grad_preact: Rows) -> Tensor:
        rows = self.linear(grad_preact, 0, self.layer.weight_in.mT, None)
        return self.routes.combine(rows, None, rows.new_empty(self.layer.source.shape))

    def _of_weight(self, weight: Tensor, grads: Rows, inputs: Rows) -> Tensor:
        if is_column_major(weight):
            return self.routes.outer_products(inputs, grads).mT
        return self.routes.outer_products(grads, inputs)

    def _of_bias(self, bias: Any, weights: Tensor, grads: Rows) -> Tensor:
        column = weights.to(grads.data.dtype)[:, None].expand(self.routes.count, 8)
        return self.routes.outer_products(Rows(column), grads)[:, 0].to(bias.dtype, copy=True)

    def _of_router(self, dots: Tensor, grad_out: Tensor) -> Tensor:
        indices, bias = self.layer.indices, self.layer.bias_out
        if bias is None:
            return dots.sum(-1)
        operands = Operands(grad_out, bias.to(grad_out.dtype), k_dim=-1)
        steps, experts = operands.linear_steps(None, None), indices.clamp(0, len(bias) - 1)
        of_bias = operands.compute(steps, indices.shape[:1], torch.float32).gather(
            1, experts.long()
        )
        return dots.sum(-1).add_(of_bias.where(experts == indices, 0))
