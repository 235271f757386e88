"""Runs the kernels that sort routes, and those that work on their rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.launching import address, aligned, dtype_name, launch, round_up
from ...specs.base import ceil_div
from ...specs.experts import kernels as specs
from ...specs.gemm import parts
from ..gemm.launch import Operands
from ..gemm.matrices import rows_of
from ..quantize.recipes import scale_shape

_MOST_SORT_CTAS, _LEAST_SPAN = 64, 128
"""Every CTA of the sort reads the counts of all. A single CTA needs no second launch."""


class Rows(NamedTuple):
    """One for each place."""

    data: Tensor
    scales: Tensor | None = None
    recipe: str = "none"
    are_tokens: bool = False
    """Then `data` has one for each token, and a GEMM gathers them."""


def strided(tokens: Tensor) -> parts.Matrix:
    return parts.Matrix(address(tokens), tokens.stride(0) * tokens.itemsize)


class Routes:
    def __init__(self, routing: Tensor, indices: Tensor) -> None:
        """`routing` holds the vectors of `Routing`, or gets them from `sort`."""
        self._tensor, self._indices, self.device = routing, indices, routing.device
        self.count, self.experts = indices.numel(), len(routing) - 3 * indices.numel()
        vectors = (address(routing) + 4 * (self.experts + i * self.count) for i in range(3))
        self.routing = specs.Routing(address(routing), *vectors)._replace(
            experts=self.experts, slots=self.count, top=indices.shape[1]
        )

    @property
    def ends(self) -> Tensor:
        return self._tensor[: self.experts]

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

    def gathered(self, tokens: Tensor) -> Rows:
        is_far_apart = tokens.stride(0) * tokens.itemsize >= 2**31
        data = aligned(tokens.contiguous() if is_far_apart else tokens, tokens.shape[1])
        return Rows(data, are_tokens=True)

    def dispatch(self, tokens: Tensor, recipe: str) -> Rows:
        """Copies each token to its places."""
        data, width = self.gathered(tokens).data, tokens.shape[1]
        if recipe == "none":
            rows = Rows(data.new_empty(self.count, width))
            fields: dict[str, Any] = {"out": rows_of(rows.data, 0)}
        else:
            rows, fields = self.new_quantized(width, recipe)
        fields |= {"routing": self.routing, "width": width, "source": strided(data)}
        launch(specs.DispatchRows(dtype_name(data.dtype), recipe, **fields), self.device)
        return rows

    def new_quantized(self, width: int, recipe: str) -> tuple[Rows, dict[str, Any]]:
        """Also the arguments of the `Pass` that fills them."""
        data = self._tensor.new_empty(self.count, width, dtype=torch.float8_e4m3fn)
        blocks, stride = scale_shape(recipe, self.count, width)[1], round_up(self.count, 4)
        scales = data.new_empty(blocks, stride, dtype=torch.float32)
        fields = {"quantized": rows_of(data, 0), "scales": parts.Scales(address(scales), 1, stride)}
        return Rows(data, scales.T[: self.count], recipe), fields

    def by_rows(self, rows: Rows, weight: Tensor) -> Operands:
        """Of each place's row and its expert's `weight`."""
        operands = Operands(rows.data, weight, k_dim=-1, transposed=(False, None))
        operands.scheduler = parts.GroupedM(offsets=self.routing.ends, has_rest=0)
        operands.problem = operands.problem._replace(m=self.count)
        operands.a = self._loader(operands.a, rows)
        return operands

    def outer_products(self, left: Rows, right: Rows) -> Tensor:
        """`left.T @ right` for each expert."""
        operands = Operands(left.data.T, right.data, transposed=(True, True))
        operands.scheduler = parts.GroupedK(offsets=self.routing.ends)
        operands.problem = operands.problem._replace(k=self.count, batches=self.experts)
        operands.a, operands.b = self._loader(operands.a, left), self._loader(operands.b, right)
        return operands.compute([], (self.experts, left.data.shape[1]), left.data.dtype)

    def _loader(self, plain: parts.Loader, rows: Rows) -> parts.Loader:
        if not rows.are_tokens:
            return plain
        tokens = self.routing.tokens
        return parts.GatherLoader(
            plain.dtype, plain.transposed, matrix=plain.matrix, indices=tokens
        )
