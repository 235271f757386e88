"""The online softmax of a thread's two rows."""

import math
import operator
from collections.abc import Sequence

from cutlass import Boolean, Float32

from ..common import ptx
from ..common.control import Value, Var, select, when
from ..common.wgmma import Registers, row_of, row_values
from .scores import Units


class OnlineSoftmax:
    def __init__(self, units: Units) -> None:
        self.units = units
        self._references = Registers(2, Float32(0))
        self._sums = Registers(2, Float32(0))  # of this thread's columns only
        self._factors = Registers(2, Float32(1))
        self._raised = Var(Boolean(False))

    def _peaks(self, scores: Sequence[Value]) -> list[Value]:
        peaks = (ptx.tree_reduce(ptx.fmax, row_values(scores, row)) for row in range(2))
        return [self.units.reference(peak) for peak in peaks]

    def restart(self, scores: Sequence[Value]) -> None:
        """Begin new rows. The reference stays finite, so hidden scores always weigh 0."""
        peaks = [ptx.lanes_reduce(ptx.fmax, peak, 4) for peak in self._peaks(scores)]
        self._references.set([ptx.fmax(peak, -ptx.FLOAT_MAX) for peak in peaks])
        self._sums.fill(0.0)

    def observe(self, scores: Sequence[Value]) -> None:
        """Raise the references if these scores need it. `rescale` must follow."""
        peaks, old = self._peaks(scores), self._references.get()
        excess = ptx.fmax(peaks[0] - old[0], peaks[1] - old[1])
        self._raised.set(ptx.any_lane(excess > self.units.headroom / self.units.outer))
        with when(self._raised.get()):
            new = [ptx.fmax(ptx.lanes_reduce(ptx.fmax, peaks[r], 4), old[r]) for r in range(2)]
            factors = [ptx.exp2((old[r] - new[r]) * self.units.outer) for r in range(2)]
            self._references.set(new)
            self._factors.set(factors)
            self._sums.set(list(map(operator.mul, self._sums.get(), factors)))

    def rescale(self, output: Registers) -> None:
        with when(self._raised.get()):
            factors = self._factors.get()
            output.set([value * factors[row_of(i)] for i, value in enumerate(output.get())])

    def weights(self, scores: Sequence[Value]) -> list[Value]:
        references = self._references.get()
        weights = [self.units.weight(s, references[row_of(i)]) for i, s in enumerate(scores)]
        sums = self._sums.get()
        self._sums.set([sum(row_values(weights, row), sums[row]) for row in range(2)])
        return weights

    def state(self) -> list[tuple[Value, Value]]:
        return list(zip(self._references.get(), self._sums.get(), strict=True))

    def normaliser(self, state: tuple[Value, Value]) -> tuple[Value, Value]:
        """For a finished row, the factor of its output and its log-sum-exp."""
        reference, total = state[0], ptx.lanes_reduce(operator.add, state[1], 4)
        lse = ptx.fma(ptx.log2(total), math.log(2), reference * self.units.to_natural)
        return select(total == 0, 0.0, ptx.reciprocal(total)), lse


def add_sink(factor: Value, lse: Value, sink: Value) -> tuple[Value, Value]:
    """`normaliser`'s results with one more logit in the denominator."""
    larger = ptx.fmax(ptx.fmax(lse, sink), -ptx.FLOAT_MAX)
    keys = ptx.exp2((lse - larger) * ptx.LOG2_E)
    total = keys + ptx.exp2((sink - larger) * ptx.LOG2_E)
    share = select(total == 0, 0.0, keys * ptx.reciprocal(total))
    return factor * share, ptx.fma(ptx.log2(total), math.log(2), larger)
