"""Runs the kernels that sort routes, and those that work on their rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...specs import experts as specs
from ...specs import gemm_parts as parts
from ...specs.base import ceil_div
from ..checks import HALVES
from ..gemm.launch import Operands
from ..gemm.matrices import rows_of
from ..gemm.scaled import ScaledGroupedGemm
from ..launching import address, dtype_name, launch, round_up
from ..quantize.recipes import scale_shape

_MOST_SORT_CTAS, _LEAST_SPAN = 64, 128
"""Every CTA of the sort reads the counts of all. One alone needs no second launch."""


class Routes:
    def __init__(self, routing: Tensor, indices: Tensor) -> None:
        """`routing` holds the vectors of `Routing`, or gets them from `sort`."""
        self._tensor, self._indices, self.device = routing, indices, routing.device
        self.count, self.experts = indices.numel(), len(routing) - 3 * indices.numel()
        vectors = (routing.data_ptr() + 4 * (self.experts + i * self.count) for i in range(3))
        self.routing = specs.Routing(routing.data_ptr(), *vectors)._replace(
            experts=self.experts, slots=self.count, top=indices.shape[1]
        )

    @property
    def order(self) -> Tensor:
        """The route of each place."""
        return self._tensor[self.experts + self.count :][: self.count]

    def sort(self) -> None:
        indices = self._indices.contiguous()
        ctas = min(ceil_div(self.count, specs.SORT_WARPS * _LEAST_SPAN), _MOST_SORT_CTAS)
        counts = self._tensor.new_empty(ctas, self.experts + 1) if ctas > 1 else None
        spec = specs.SortRoutes(
            routing=self.routing,
            indices=address(indices),
            is_long=int(indices.itemsize == 8),
            ctas=ctas,
            span=round_up(ceil_div(self.count, ctas * specs.SORT_WARPS), 32),
            counts=address(counts),
        )
        if ctas > 1:
            launch(replace(spec, only_counts=1), self.device)
        launch(spec, self.device)

    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> Tensor:
        spec = specs.CombineRoutes(
            dtype_name(rows.dtype, HALVES),
            routing=self.routing,
            width=out.shape[1],
            source=rows_of(rows, 0),
            weights=address(weights),
            out=rows_of(out, 0),
        )
        launch(spec, self.device)
        return out

    def quantized(self, spec: specs.Rows, width: int) -> tuple[Tensor, Tensor]:
        """Runs `spec`, and gives its rows in e4m3 and their scales."""
        data = self._tensor.new_empty(self.count, width, dtype=torch.float8_e4m3fn)
        blocks, stride = scale_shape(spec.recipe, self.count, width)[1], round_up(self.count, 4)
        scales = data.new_empty(blocks, stride, dtype=torch.float32)
        described = parts.Scales(scales.data_ptr(), 1, stride)
        launch(replace(spec, quantized=rows_of(data, 0), scales=described), self.device)
        return data, scales.T[: self.count]

    def by_rows(self, rows: Tensor, weight: Tensor, gathers: bool = False) -> Operands:
        """Of each place's row and its expert's `weight`. It `gathers` a token's row."""
        operands = Operands(rows, weight, k_dim=-1, transposed=(False, None))
        operands.scheduler = parts.GroupedM(offsets=self.routing.ends, has_rest=0)
        operands.problem = operands.problem._replace(m=self.count)
        if gathers:
            operands.a = self._gathered(operands.a)
        return operands

    def by_rows_in_fp8(
        self,
        rows: Sequence[Tensor],
        weight: Sequence[Tensor],
        bias: Tensor | None,
        recipes: Sequence[str],
        out: Tensor,
    ) -> Tensor:
        """Both operands are data and scales."""
        call = ScaledGroupedGemm(
            rows[0],
            weight[0].mT,
            rows[1],
            weight[1].mT,
            self._tensor[: self.experts],
            bias,
            recipe_a=recipes[0],
            recipe_b=recipes[1],
            out_dtype=out.dtype,
        )
        operands, steps = call.composition(has_rest=0)
        return operands.store(steps, out)

    def outer_products(
        self, left: Tensor, right: Tensor, gathers: str, dtype: torch.dtype
    ) -> Tensor:
        """`left.T @ right` for each expert. It `gathers` tokens' rows of "left" or "right"."""
        operands = Operands(left.T, right, transposed=(True, True))
        operands.scheduler = parts.GroupedK(offsets=self.routing.ends)
        operands.problem = operands.problem._replace(k=self.count, batches=self.experts)
        if gathers == "left":
            operands.a = self._gathered(operands.a)
        if gathers == "right":
            operands.b = self._gathered(operands.b)
        return operands.compute([], (self.experts, left.shape[1]), dtype)

    def _gathered(self, loader: parts.Loader) -> parts.Loader:
        tokens = self.routing.tokens
        return parts.GatherLoader(
            loader.dtype, loader.transposed, matrix=loader.matrix, indices=tokens
        )
