"""The steps of a mixture of experts on Hopper.

forward    sort, up (activates), down, combine
backward   through down (differentiates), the gradient of down's weight,
           through up, combine, the gradient of up's weight
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.experts import Activation
from ...runtime.checks import HALVES
from ...runtime.launching import address, dtype_name, launch
from ...specs.base import Spec, ceil_div
from ...specs.experts import kernels as specs
from ...specs.gemm import parts
from ...specs.gemm.parts import DOT_COLUMNS, GATED, Matrix
from ..gemm.launch import Operands
from ..gemm.matrices import is_column_major, rows_of
from .layer import Layer
from .routes import Routes, Rows


class Steps:
    """What the steps in 16 bits and in fp8 share."""

    def __init__(self, layer: Layer, activation: Activation, routing: Tensor) -> None:
        self.dtype, self.activation = dtype_name(layer.source.dtype, HALVES), activation
        self.layer = layer._replace(weights=layer.weights.contiguous())
        self.routes = Routes(routing, layer.indices)
        self.inner, self.hidden = layer.weight_in.shape[1], layer.weight_out.shape[2]

    def new_rows(self, width: int) -> Tensor:
        return self.layer.source.new_empty(self.routes.count, width)

    def activating(self, kind: type[specs.Activating], preact: Tensor, **more: Any) -> Spec:
        name, interleaved, swiglu = self.activation
        more |= {"routing": self.routes.routing, "source": rows_of(preact, 0)}
        return kind(self.dtype, name, interleaved, swiglu=swiglu, **more)

    def outer_products(self, left: Any, right: Any) -> Tensor:
        """`left.T @ right` for each expert."""
        raise NotImplementedError

    def of_input(self, rows: Tensor) -> Tensor:
        return self.routes.combine(rows, None, rows.new_empty(self.layer.source.shape))

    def of_weight(self, weight: Tensor, grads: Any, inputs: Any) -> Tensor:
        if is_column_major(weight):
            return self.outer_products(inputs, grads).mT
        return self.outer_products(grads, inputs)

    def of_router(self, dots: Tensor, grad_out: Tensor) -> Tensor:
        indices, bias = self.layer.indices, self.layer.bias_out
        if bias is None:
            return dots.sum(-1)
        operands = Operands(grad_out, bias.to(grad_out.dtype), k_dim=-1)
        steps, experts = operands.linear_steps(None, None), indices.clamp(0, len(bias) - 1)
        of_bias = operands.compute(steps, indices.shape[:1], torch.float32)
        return dots.sum(-1).add_(of_bias.gather(1, experts.long()).where(experts == indices, 0))


class HalfSteps(Steps):
    def dense(self, weight: Tensor) -> Tensor:
        """A weight as a GEMM takes it."""
        return weight

    def forward(self, out: Tensor, saved: Tensor | None) -> None:
        layer = self.layer
        self.routes.sort()
        hidden = Rows(self._up(self._rows(layer.source), self.dense(layer.weight_in), saved))
        rows = self._linear(hidden, self.dense(layer.weight_out), layer.bias_out)
        self.routes.combine(rows, layer.weights, out)

    def backward(self, grad_out: Tensor, preact: Tensor, wanted: Any) -> tuple:
        """Of the temporaries that are as wide as the input, one exists at a time."""
        layer, gradients = self.layer, {}
        results, grads = self.new_rows(self.inner + self.hidden), self._rows(grad_out)
        grad_preact, hidden = map(Rows, results.split([self.inner, self.hidden], 1))
        dots = self._through_activation(grads, preact, results)
        if wanted.weight_out:
            gradients["weight_out"] = self.of_weight(layer.weight_out, grads, hidden)
        if wanted.bias_out:
            weights = layer.weights.view(-1).index_select(0, self.routes.order)
            gradients["bias_out"] = self._of_bias(layer.bias_out, weights, grads)
        del grads
        if wanted.source:
            of_rows = self._linear(grad_preact, self.dense(layer.weight_in).mT)
            gradients["source"] = self.of_input(of_rows)
            del of_rows
        if wanted.weight_in:
            rows = self._rows(layer.source)
            gradients["weight_in"] = self.of_weight(layer.weight_in, grad_preact, rows)
        if wanted.bias_in:
            gradients["bias_in"] = self._of_bias(layer.bias_in, dots.new_ones(1), grad_preact)
        if wanted.weights:
            gradients["weights"] = self.of_router(dots, grad_out)
        return tuple(map(gradients.get, Layer._fields))

    def outer_products(self, left: Rows, right: Rows) -> Tensor:
        return self.routes.outer_products(left, right)

    def _halves(self, rows: Tensor | None) -> Matrix:
        return Matrix() if rows is None else rows_of(rows, 0)._replace(half_stride=2 * self.hidden)

    def _rows(self, tokens: Tensor) -> Rows:
        copies = specs.copies_rows(self.routes.count, self.routes.experts, self.inner)
        return self.routes.dispatch(tokens, "none") if copies else self.routes.gathered(tokens)

    def _linear(
        self, rows: Rows, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.new_rows(weight.shape[1]) if out is None else out
        operands = self.routes.by_rows(rows, weight)
        return operands.store([operands.bias(bias)], out)

    def _up(self, rows: Rows, weight: Tensor, saved: Tensor | None) -> Tensor:
        """The first layer and its activation."""
        if not self.activation.is_plain or is_column_major(weight):
            return self.activated(self._linear(rows, weight, self.layer.bias_in, saved))
        name, hidden = self.activation.name, self.hidden
        operands = self.routes.by_rows(rows, weight)
        bias = operands.bias(self.layer.bias_in)
        if name in GATED:
            matrix = operands.b.matrix._replace(half_stride=hidden * operands.b.matrix.stride)
            operands.b = parts.GatedLoader(self.dtype, matrix=matrix)
            operands.problem = operands.problem._replace(n=hidden)
            half_stride = hidden * (4 if bias.is_float32 else 2)
            bias = replace(bias, vectors=bias.vectors._replace(half_stride=half_stride))
        steps = bias, parts.SavePreact(matrix=self._halves(saved)), parts.Activation(name)
        return operands.store(steps, self.new_rows(hidden))

    def activated(self, preact: Tensor) -> Tensor:
        out = self.new_rows(self.hidden)
        spec = self.activating(specs.ActivateRows, preact, width=self.hidden, out=rows_of(out, 0))
        launch(spec, out.device)
        return out

    def _through_activation(self, grads: Rows, preact: Tensor, results: Tensor) -> Tensor:
        """Fills `results`, and gives the shares of the router's gradient."""
        layer, routes, is_fused = self.layer, self.routes, self.activation.is_plain
        shares = ceil_div(self.hidden, DOT_COLUMNS) if is_fused else 1
        dots = layer.weights.new_zeros(*layer.weights.shape, shares)
        router = {"weights": address(layer.weights), "dots": address(dots)}
        if is_fused:
            step = parts.RoutedActivationBackward(
                self.dtype,
                self.activation.name,
                matrix=self._halves(results),
                preact=self._halves(preact),
                routes=routes.routing.routes,
                **router,
            )
            routes.by_rows(grads, self.dense(layer.weight_out).mT).run(step)
            return dots
        grad = self._linear(grads, self.dense(layer.weight_out).mT)
        fields = {"width": self.hidden, "grad": rows_of(grad, 0), "out": rows_of(results, 0)}
        launch(self.activating(specs.ActivateRowsBackward, preact, **fields, **router), dots.device)
        return dots

    def _of_bias(self, bias: Any, weights: Tensor, grads: Rows) -> Tensor:
        column = weights.to(grads.data.dtype)[:, None].expand(self.routes.count, 8)
        return self.outer_products(Rows(column), grads)[:, 0].to(bias.dtype, copy=True)
