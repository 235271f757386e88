"""The steps of a mixture of experts on Hopper.

    forward    sort, up (gathers rows, activates), down, combine
    backward   through down (gathers rows, differentiates), the gradient of down's weight,
               through up, combine, the gradient of up's weight

The gradients of the weights gather rows too, and are never fp8. The other GEMMs' 8-bit rows are
written in sorted order, by the kernel that quantises them.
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
from ..gemm.matrices import rows_of
from ..launching import aligned, dtype_name, launch
from .layer import Layer
from .routes import Routes


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-2) == 1 and weight.stride(-1) != 1


def _gatherable(rows: Tensor) -> Tensor:
    is_far_apart = rows.stride(0) * rows.itemsize >= 2**31
    return aligned(rows.contiguous() if is_far_apart else rows, rows.shape[1])


class Launch:
    def __init__(
        self,
        layer: Layer,
        activation: Activation,
        recipe: Recipe | None,
        routing: Tensor,
        narrow: Sequence[Any],
    ) -> None:
        """`narrow` holds the data and the scales of each weight, as this direction takes it."""
        self._dtype = dtype_name(layer.source.dtype, HALVES)
        self._layer = layer._replace(
            source=_gatherable(layer.source), weights=layer.weights.contiguous()
        )
        self._activation, self._recipe, self._narrow = activation, recipe, narrow
        self._routes, self._row_recipe = (
            Routes(routing, layer.indices),
            recipe.activations if recipe else "none",
        )
        self._inner, self._hidden = layer.weight_in.shape[1], layer.weight_out.shape[2]

    def _new_rows(self, width: int) -> Tensor:
        return self._layer.source.new_empty(self._routes.count, width)

    def _halves(self, rows: Tensor | None) -> Matrix:
        return Matrix() if rows is None else rows_of(rows, 0)._replace(half_stride=2 * self._hidden)

    def _linear(
        self,
        rows: Any,
        layer: int,
        bias: Tensor | None,
        *,
        back: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """By the first or the second weight. Rows that enter the experts are the tokens' own."""
        routes, weight, of_tokens = self._routes, self._layer[1:3][layer], layer == back
        weight = weight.mT if back else weight
        out = self._new_rows(weight.shape[1]) if out is None else out
        if not self._recipe:
            operands = routes.by_rows(rows, weight, gathers=of_tokens)
            return operands.store([operands.bias(bias)], out)
        if of_tokens:
            source, width = Matrix(rows.data_ptr(), 2 * rows.stride(0)), rows.shape[1]
            spec = specs.DispatchRows(
                self._dtype, self._row_recipe, routing=routes.routing, width=width, source=source
            )
            rows = routes.quantized(spec, width)
        return routes.by_rows_in_fp8(rows, self._narrow[layer], bias, self._recipe[:2], out)

    def _row_kernel(
        self, kind: type[specs.ActivateRows], preact: Tensor, **more: Any
    ) -> specs.ActivateRows:
        name, interleaved, swiglu = self._activation
        more |= {
            "routing": self._routes.routing,
            "width": self._hidden,
            "source": rows_of(preact, 0),
        }
        return kind(self._dtype, self._row_recipe, name, interleaved, swiglu=swiglu, **more)

    def forward(self, out: Tensor, saved: Tensor | None) -> None:
        layer = self._layer
        self._routes.sort()
        has_epilogue = self._activation.is_plain and not (
            self._recipe or is_transposed(layer.weight_in)
        )
        hidden = (
            self._up_with_activation(saved) if has_epilogue else self._up_then_activation(saved)
        )
        self._routes.combine(self._linear(hidden, 1, layer.bias_out), layer.weights, out)

    def _up_with_activation(self, saved: Tensor | None) -> Tensor:
        layer, name, hidden = self._layer, self._activation.name, self._hidden
        operands = self._routes.by_rows(layer.source, layer.weight_in, gathers=True)
        bias = operands.bias(layer.bias_in)
        if name in GATED:
            matrix, item = operands.b.matrix, 4 if bias.is_float32 else 2
            operands.b = parts.GatedLoader(
                self._dtype, matrix=matrix._replace(half_stride=hidden * matrix.stride)
            )
            operands.problem = operands.problem._replace(n=hidden)
            bias = replace(bias, vectors=bias.vectors._replace(half_stride=hidden * item))
        steps = bias, parts.SavePreact(matrix=self._halves(saved)), parts.Activation(name)
        return operands.store(steps, self._new_rows(hidden))

    def _up_then_activation(self, saved: Tensor | None) -> Any:
        preact = self._linear(self._layer.source, 0, self._layer.bias_in, out=saved)
        spec = self._row_kernel(specs.ActivateRows, preact)
        if self._recipe:
            return self._routes.quantized(spec, self._hidden)
        hidden = self._new_rows(self._hidden)
        launch(replace(spec, out=rows_of(hidden, 0)), hidden.device)
        return hidden

    def backward(self, grad_out: Tensor, preact: Tensor, needs: Sequence[int]) -> tuple:
        layer, routes, grad_out = self._layer, self._routes, _gatherable(grad_out)
        results = self._new_rows(self._inner + self._hidden)
        grad_preact, hidden = results.split([self._inner, self._hidden], 1)
        dots, narrow = self._through_activation(
            grad_out, aligned(preact.contiguous(), self._inner), results
        )

        def of_input() -> Tensor:
            rows = self._linear(narrow or grad_preact, 0, None, back=True)
            return routes.combine(rows, None, rows.new_empty(layer.source.shape))

        def of_bias(bias: Any, weights: Tensor, grad: Tensor, gathers: str) -> Tensor:
            column = weights.to(grad.dtype)[:, None].expand(routes.count, 8)
            return routes.outer_products(column, grad, gathers, grad.dtype)[:, 0].to(
                bias.dtype, copy=True
            )

        # The input's comes first, as its rows are the largest temporary.
        gradients = (
            of_input,
            lambda: self._of_weight(layer.weight_in, grad_preact, layer.source, "right"),
            lambda: self._of_weight(layer.weight_out, grad_out, hidden, "left"),
            None,
            lambda: self._of_router(dots, grad_out),
            lambda: of_bias(layer.bias_in, dots.new_ones(1), grad_preact, ""),
            lambda: of_bias(
                layer.bias_out, layer.weights.view(-1)[routes.order], grad_out, "right"
            ),
        )
        return tuple(
            compute() if compute and need else None
            for compute, need in zip(gradients, needs, strict=True)
        )

    def _through_activation(
        self, grad_out: Tensor, preact: Tensor, results: Tensor
    ) -> tuple[Tensor, Any]:
        """Fills `results`. Gives the shares of the router's gradient, and any 8-bit rows."""
        layer, routes = self._layer, self._routes
        has_epilogue = self._activation.is_plain and not self._recipe
        shares = ceil_div(self._hidden, DOT_COLUMNS) if has_epilogue else 1
        dots = layer.weights.new_zeros(*layer.weights.shape, shares)
        router = {"weights": layer.weights.data_ptr(), "dots": dots.data_ptr()}
        if has_epilogue:
            step = parts.RoutedActivationBackward(
                self._dtype,
                self._activation.name,
                matrix=self._halves(results),
                preact=self._halves(preact),
                routes=routes.routing.routes,
                **router,
            )
            routes.by_rows(grad_out, layer.weight_out.mT, gathers=True).run(step)
            return dots, None
        grad = self._linear(grad_out, 1, None, back=True)
        spec = self._row_kernel(
            specs.ActivateRowsBackward,
            preact,
            grad=rows_of(grad, 0),
            out=rows_of(results, 0),
            **router,
        )
        if self._recipe:
            return dots, routes.quantized(spec, self._inner)
        launch(spec, dots.device)
        return dots, None

    def _of_weight(self, weight: Tensor, grad: Tensor, rows: Tensor, gathers: str) -> Tensor:
        if not is_transposed(weight):
            return self._routes.outer_products(grad, rows, gathers, weight.dtype)
        other = "left" if gathers == "right" else "right"
        return self._routes.outer_products(rows, grad, other, weight.dtype).mT

    def _of_router(self, dots: Tensor, grad_out: Tensor) -> Tensor:
        indices, bias = self._layer.indices, self._layer.bias_out
        if bias is None:
            return dots.sum(-1)
        operands, experts = (
            Operands(grad_out, bias.to(grad_out.dtype), k_dim=-1),
            indices.clamp(0, len(bias) - 1),
        )
        of_bias = operands.compute(
            operands.linear_steps(None, None), indices.shape[:1], torch.float32
        )
        return dots.sum(-1).add_(of_bias.gather(1, experts.long()).where(experts == indices, 0))
