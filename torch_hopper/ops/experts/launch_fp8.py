"""The steps of a mixture of experts whose six GEMMs are fp8.

Each 8-bit operand is written in sorted order, by the kernel that computes or gathers it. The
gradients of the weights sum over places, so their operands are transposed tiles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.experts import Activation
from ...runtime.launching import address, launch
from ...specs.base import ceil_div
from ...specs.experts import kernels as specs
from ...specs.experts.kernels import TILE
from ...specs.gemm import parts
from ...specs.gemm.parts import Scales
from ..gemm.fp8_linear import Recipe
from ..gemm.launch import Operands
from ..gemm.matrices import rows_of
from ..gemm.scaled import ScaledGroupedGemm
from .launch import Steps
from .layer import Layer
from .routes import Rows, strided


class Transposed(NamedTuple):
    """[tiles, width, places of a tile], and a scale for each line. 128 lines have the same."""

    data: Tensor
    scales: Tensor


def new_transposed(layer: Layer, width: int) -> Transposed:
    tiles = specs.most_tiles(layer.indices.numel(), layer.weight_in.shape[0])
    return Transposed(
        layer.source.new_empty(tiles, width, TILE, dtype=torch.float8_e4m3fn),
        layer.source.new_empty(tiles, width, dtype=torch.float32),
    )


class Fp8Steps(Steps):
    def __init__(
        self,
        layer: Layer,
        activation: Activation,
        routing: Tensor,
        recipe: Recipe,
        narrow: Sequence[Any],
    ) -> None:
        """`narrow` holds the data and the scales of each weight, as this direction takes it."""
        super().__init__(layer, activation, routing)
        self._recipe, self._narrow = recipe, narrow

    def forward(self, out: Tensor, saved: Tensor | None, hidden: Sequence[Any]) -> None:
        layer, routes = self.layer, self.routes
        routes.sort()
        self._cut_tiles()
        preact = self._linear(self._dispatched(layer.source), 0, layer.bias_in, saved)
        rows = self._activated(specs.ActivateTiles, preact, self.hidden, hidden)
        routes.combine(self._linear(rows, 1, layer.bias_out), layer.weights, out)

    def backward(self, grad_out: Tensor, preact: Tensor, hidden: Transposed, wanted: Any) -> tuple:
        layer, gradients = self.layer, {}
        self._cut_tiles()
        through = self._linear(self._dispatched(grad_out), 1, None)
        dots = layer.weights.new_zeros(*layer.weights.shape, ceil_div(self.inner, TILE))
        tiles = new_transposed(layer, self.inner) if wanted.weight_in or wanted.bias_in else None
        grad_preact = self._activated(
            *(specs.ActivateTilesBackward, preact, self.inner, tiles),
            grad=rows_of(through, 0),
            weights=address(layer.weights),
            dots=address(dots),
        )
        del through
        if wanted.source:
            gradients["source"] = self.of_input(self._linear(grad_preact, 0, None))
        del grad_preact
        if wanted.weight_in:
            gradients["weight_in"] = self.of_weight(layer.weight_in, tiles, self._of(layer.source))
        if wanted.bias_in:
            gradients["bias_in"] = self._of_bias(layer.bias_in, tiles)
        tiles = self._of(grad_out, layer.weights) if wanted.weight_out or wanted.bias_out else None
        if wanted.weight_out:
            gradients["weight_out"] = self.of_weight(layer.weight_out, tiles, hidden)
        if wanted.bias_out:
            gradients["bias_out"] = self._of_bias(layer.bias_out, tiles)
        if wanted.weights:
            gradients["weights"] = self.of_router(dots, grad_out)
        return tuple(map(gradients.get, Layer._fields))

    def _cut_tiles(self) -> None:
        routes = self.routes
        tiles = specs.most_tiles(routes.count, routes.experts)
        self._tables = self.layer.source.new_empty(2 * tiles + routes.experts, dtype=torch.int32)
        spans = address(self._tables)
        self._tiling = specs.Tiling(spans, spans + 8 * tiles, tiles)
        launch(specs.CutTiles(routing=routes.routing, tiling=self._tiling), routes.device)

    def _dispatched(self, tokens: Tensor) -> Rows:
        return self.routes.dispatch(tokens, self._recipe.activations)

    def _tile_fields(self, width: int, out: Sequence[Any] | None) -> dict[str, Any]:
        data, scales = out or (None, None)
        targets = {"transposed": address(data), "transposed_scales": address(scales)}
        return {"routing": self.routes.routing, "tiling": self._tiling, "width": width, **targets}

    def _activated(
        self, kind: Any, preact: Tensor, width: int, transposed: Sequence[Any] | None, **more: Any
    ) -> Rows:
        """Scales of a whole row would take a second pass, so any recipe gets those of blocks."""
        rows, fields = self.routes.new_quantized(width, "1x128")
        fields |= self._tile_fields(width, transposed)
        launch(self.activating(kind, preact, **fields, **more), preact.device)
        return rows

    def _of(self, tokens: Tensor, weights: Tensor | None = None) -> Transposed:
        data, out = self.routes.gathered(tokens).data, new_transposed(self.layer, tokens.shape[1])
        spec = specs.TransposeTokens(
            self.dtype,
            source=strided(data),
            weights=address(weights),
            **self._tile_fields(tokens.shape[1], out),
        )
        launch(spec, data.device)
        return out

    def _linear(
        self, rows: Rows, layer: int, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """By the weight of the first or the second `layer`."""
        (weight, scales), recipe = self._narrow[layer], self._recipe.weights
        (experts, n, k), first = weight.shape, []
        if rows.recipe == "1x128" and recipe == "row":
            # A scale for each column slows the main loop, and costs the epilogue nothing.
            columns, one = scales.contiguous(), scales.new_ones(1)
            by_column = Scales(address(columns), 1, batch_stride=n)
            first = [parts.Dequantize(rows=Scales(address(one)), columns=by_column)]
            scales, recipe = one.expand(experts, ceil_div(n, TILE), ceil_div(k, TILE)), "128x128"
        tensors: tuple = rows.data, weight.mT, rows.scales, scales.mT, self.routes.ends, bias
        options: dict = {
            "recipe_a": rows.recipe,
            "recipe_b": recipe,
            "out_dtype": self.layer.source.dtype,
        }
        operands, steps = ScaledGroupedGemm(*tensors, **options).grouped_composition(has_rest=0)
        return operands.store([*first, *steps], self.new_rows(n) if out is None else out)

    def outer_products(self, left: Transposed, right: Transposed) -> Tensor:
        operands, (tiles, m, _) = Operands(left.data, right.data, k_dim=-1), left.data.shape
        operands.a, operands.b = (
            parts.BlockedLoader(loader.dtype, matrix=loader.matrix)
            for loader in (operands.a, operands.b)
        )
        operands.scheduler = parts.GroupedK(offsets=self._tiling.ends)
        operands.problem = operands.problem._replace(k=TILE * tiles, batches=self.routes.experts)
        operands.main_loop = parts.BlockScaledLoop(
            rows=Scales(address(left.scales), 1, m),
            columns=Scales(address(right.scales), TILE, right.scales.shape[1]),
        )
        return operands.compute([], (self.routes.experts, m), self.layer.source.dtype)

    def _of_bias(self, bias: Any, grads: Any) -> Tensor:
        ones = Transposed(*(tensor.fill_(1) for tensor in new_transposed(self.layer, 8)))
        return self.outer_products(grads, ones)[..., 0].to(bias.dtype, copy=True)
