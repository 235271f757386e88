"""A mixture of experts. Rows are sorted by expert, as for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..specs.experts.kernels import TILE, Swiglu
from . import gemm
from .quantize import quantize


class Activation(NamedTuple):
    name: str
    interleaved: bool
    swiglu: Swiglu

    @property
    def is_plain(self) -> bool:
        return not self.interleaved and self.swiglu == Swiglu()

    def _concatenated(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, 0::2], x[:, 1::2]], 1) if self.interleaved else x

    def _swiglu_terms(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (gate, up), (limit, alpha, offset, _) = x.tensor_split(2, 1), self.swiglu
        held = gate.clamp(max=limit)
        return held, torch.sigmoid(alpha * held), up.clamp(-limit, limit) + offset

    def forward(self, x: Tensor) -> Tensor:
        if self.name != "swiglu":
            return gemm.activate(self.name, self._concatenated(x))
        held, sigmoid, factor = self._swiglu_terms(self._concatenated(x))
        return held * sigmoid * factor

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        x = self._concatenated(x)
        if self.name == "swiglu":
            held, sigmoid, factor = self._swiglu_terms(x)
            alpha, limit = self.swiglu.alpha, self.swiglu.gradient_limit
            gate, up = x.tensor_split(2, 1)
            of_gate = grad * factor * sigmoid * (1 + alpha * held * (1 - sigmoid))
            halves = (
                of_gate.masked_fill(gate > limit, 0),
                (grad * held * sigmoid).masked_fill(up.abs() > limit, 0),
            )
            grad = torch.cat(halves, 1)
        else:
            grad = gemm.activation_backward(self.name, grad, x)
        return torch.stack(grad.tensor_split(2, 1), 2).flatten(1) if self.interleaved else grad


def sort_routes(indices: Tensor, experts: int) -> Tensor:
    """The vectors of `specs.experts.Routing`, one after the other."""
    bins = indices.flatten().long()
    bins = bins.where((bins >= 0) & (bins < experts), experts)
    in_order, routes = bins.sort(stable=True)
    ends = torch.searchsorted(in_order, torch.arange(experts, device=bins.device), right=True)
    places = routes.argsort().where(bins < experts, -1)
    return torch.cat([ends, places, routes, routes // max(indices.shape[1], 1)]).int()


def _through_fp8(rows: Tensor, block: tuple[int, int]) -> Tensor:
    if rows.numel() == 0:
        return gemm.widened(rows)
    data, scale = quantize(rows, torch.float8_e4m3fn, block, (-(-len(rows) // block[0]), -1))
    return gemm.dequantised(data, scale, block)


class Routes:
    """The routes that are not dropped."""

    def __init__(self, routing: Tensor, weights: Tensor, block: tuple[int, int] | None) -> None:
        """`block` is what shares a scale in the rows of an fp8 GEMM."""
        self._ends, vectors = routing.tensor_split([len(routing) - 3 * weights.numel()])
        _, self.routes, self.tokens = vectors.view(3, weights.numel())[:, : self._ends[-1]].long()
        self.weights, self._block, self._count = (
            weights.flatten()[self.routes, None],
            block,
            len(weights),
        )

    def linear(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        block: tuple[int, int] | None = None,
    ) -> Tensor:
        """In fp8, `block` takes the place of the recipe's."""
        rows = _through_fp8(rows, block or self._block) if self._block else gemm.widened(rows)
        return gemm.grouped(
            rows, weight.mT, self._ends, bias, rows.new_empty(len(rows), weight.shape[1])
        )

    def outer_products(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` for each expert."""
        if self._block:
            sides = (rows.tensor_split(self._ends[:-1].tolist()) for rows in (left, right))
            left, right = (
                torch.cat([_through_fp8(x, (TILE, TILE)) for x in groups]) for groups in sides
            )
        out = gemm.widened(left).new_empty(len(self._ends), left.shape[1], right.shape[1])
        return gemm.grouped(left.T, right, self._ends, None, out)

    def combine(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(self._count, rows.shape[1])
        return sums.index_put_((self.tokens,), rows, accumulate=True)
