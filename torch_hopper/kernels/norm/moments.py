"""A row's mean and spread.

LayerNorm subtracts a first estimate of the mean, and then also sums what is left. That corrects
the estimate's rounding, so neither a large mean nor a constant row loses anything.
"""

from collections.abc import Callable, Sequence

from cutlass import Float32

from ..common import ptx
from ..common.control import Value, select
from .row_sums import RowSums
from .rows import RowPart

Vectors = Callable[[int], Sequence[Value]]
"""Gives the thread's n-th vector. Calling it again is cheaper than keeping floats in registers."""


class Moments:
    def __init__(
        self,
        part: RowPart,
        sums: RowSums,
        remaining: Value,
        values: Vectors,
        gradients: Vectors | None = None,
    ) -> None:
        """With `gradients`, also finds their mean and their projection on the normalised row."""
        self._values, self._centred = values, part.spec.centred
        width, indices = part.problem.width, range(len(part.offsets))
        per_element = ptx.compute("rcp.rn.f32", Float32, Float32(width))
        if self._centred:
            self._estimate = sums.total([x for i in indices for x in values(i)])[0] * per_element
        terms: dict[str, list[Value]] = {}

        def add(name: str, left: Sequence[Value], right: Sequence[Value] | None = None) -> None:
            chains = terms.setdefault(name, [Float32(0)] * 2)
            for i, value in enumerate(left):
                chains[i & 1] = (
                    ptx.fma(value, right[i], chains[i & 1]) if right else chains[i & 1] + value
                )

        for index, offset in enumerate(part.offsets):
            deviations = self._deviations(index)
            if self._centred:
                deviations = [
                    select(remaining > offset + i, d, 0.0) for i, d in enumerate(deviations)
                ]
                add("rest", deviations)
            add("square", deviations, deviations)
            if gradients:
                own = gradients(index)
                add("product", own, deviations)
                if self._centred:
                    add("gradient", own)
        totals = zip(terms, sums.total(*terms.values()), strict=True)
        means = {name: total * per_element for name, total in totals}
        rest, self.mean_gradient = means.get("rest"), means.get("gradient")
        variance = means["square"] if rest is None else ptx.fma(-rest, rest, means["square"])
        variance = select(variance < 0, 0.0, variance)
        self.scale = ptx.compute("rsqrt.approx.f32", Float32, variance + part.problem.eps)
        self._rest = rest
        if gradients:
            product = means["product"]
            self.projection = self.scale * (
                product if rest is None else product - rest * self.mean_gradient
            )

    def _deviations(self, index: int) -> list[Value]:
        return [x - self._estimate if self._centred else x for x in self._values(index)]

    def normalised(self, index: int) -> list[Value]:
        return [
            (d - self._rest if self._centred else d) * self.scale for d in self._deviations(index)
        ]
