"""A row's mean and spread.

LayerNorm sums the values and their squares in one round. Where the mean outweighs the spread, the
variance would cancel, so a second round sums the deviations from that mean. They also correct its
rounding: neither a large mean nor a constant row loses anything.
"""

from collections.abc import Callable, Sequence

from ..common import ptx
from ..common.dsl import Float32, Value, Var, select, when
from ..common.wgmma import Registers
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
        vote: Callable[[Value], Value] = ptx.any_lane,
    ) -> None:
        """With `gradients`, also finds their mean and their projection on the normalised row.

        `vote` tells whether any row asks for a second round, among those that take it together.
        """
        self._part, self._sums, self._values, self._gradients = part, sums, values, gradients
        means = self._means(values)
        if part.spec.centred:
            means = self._centre(means, remaining, vote)
        self.scale = ptx.compute("rsqrt.approx.f32", Float32, means["square"] + part.problem.eps)
        if gradients:
            self.projection = self.scale * means["product"]
            self.mean_gradient = means.get("gradient")

    def _means(self, values: Vectors) -> dict[str, Value]:
        part, terms = self._part, dict[str, list[Value]]()

        def add(name: str, left: Sequence[Value], right: Sequence[Value] | None = None) -> None:
            chains = terms.setdefault(name, [])
            for i, value in enumerate(left):
                if len(chains) < 2:
                    chains.append(ptx.rounded_mul(value, right[i]) if right else value)
                else:
                    total = chains[i & 1]
                    chains[i & 1] = ptx.fma(value, right[i], total) if right else total + value

        for index in range(len(part.offsets)):
            vector = values(index)
            add("square", vector, vector)
            if part.spec.centred:
                add("value", vector)
            if self._gradients:
                gradients = self._gradients(index)
                add("product", gradients, vector)
                if part.spec.centred:
                    add("gradient", gradients)
        thread_sums = [even + odd for even, odd in terms.values()]
        totals = dict(zip(terms, self._sums.totals(thread_sums), strict=True))
        means = {name: total * part.problem.per_element for name, total in totals.items()}
        if part.spec.centred:  # a true division, so that a constant row's mean is exact
            remainder = ptx.fma(-means["value"], part.problem.width, totals["value"])
            means["value"] = ptx.fma(remainder, part.problem.per_element, means["value"])
        return means

    def _centre(
        self, plain: dict[str, Value], remaining: Value, vote: Callable[[Value], Value]
    ) -> dict[str, Value]:
        """Turns the means of squares and products into those of deviations."""
        mean, square = plain["value"], plain["square"]
        is_safe = (2 * mean * mean <= square) & (square <= ptx.FLOAT_MAX)
        estimate, kept = Var(Float32(0)), Registers(len(plain), Float32(0))
        kept.set(list(plain.values()))

        def deviations(index: int) -> list[Value]:
            columns = enumerate(self._values(index), self._part.offsets[index])
            return [select(remaining > i, x - estimate.get(), 0.0) for i, x in columns]

        with when(vote(~is_safe)):
            # A safe row among them gets the same bits again.
            estimate.set(select(is_safe, 0.0, mean))
            kept.set(list(self._means(deviations).values()))
        means = dict(zip(plain, kept.get(), strict=True))
        rest = means["value"]
        self._mean = estimate.get() + rest
        self._mean_error = (self._mean - estimate.get()) - rest
        variance = ptx.fma(-rest, rest, means["square"])
        means["square"] = select(variance < 0, 0.0, variance)
        if self._gradients:
            means["product"] -= rest * means["gradient"]
        return means

    def normalised(self, index: int) -> list[Value]:
        if not self._part.spec.centred:
            return [x * self.scale for x in self._values(index)]
        shift = self._mean_error * self.scale
        return [ptx.fma(x - self._mean, self.scale, shift) for x in self._values(index)]
