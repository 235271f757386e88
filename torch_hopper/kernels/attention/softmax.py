"""The online softmax of a thread's two rows.

Only a row's first block looks for its maximum. Later ones keep that reference, and learn from their
sums whether it was too low. That is rare, and only then are the weights computed a second time.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Float32

from ..common import ptx
from ..common.control import Value, select, when
from ..common.wgmma import Registers, row_of, row_values
from .scores import Units

Keep = Callable[[list[Value]], None]
"""Takes a block's weights. A second call replaces those of the first."""


class OnlineSoftmax:
    def __init__(self, units: Units) -> None:
        self.units = units
        self._references = Registers(2, Float32(0))
        self._sums = Registers(2, Float32(0))  # of this thread's columns only

    def _peaks(self, scores: Sequence[Value]) -> list[Value]:
        peaks = (ptx.tree_reduce(ptx.fmax, row_values(scores, row)) for row in range(2))
        return [ptx.lanes_reduce(ptx.fmax, self.units.reference(peak), 4) for peak in peaks]

    def restart(self, scores: Sequence[Value]) -> None:
        """Begin new rows. The reference stays finite, so hidden scores always weigh 0."""
        self._references.set([ptx.fmax(peak, -ptx.FLOAT_MAX) for peak in self._peaks(scores)])

    def _weigh(self, scores: Sequence[Value], keep: Keep) -> list[list[Value]]:
        """For each row, the sums of runs of its weights."""
        references, terms = self._references.get(), self.units.terms
        weights = [self.units.weight(s, references[row_of(i)]) for i, s in enumerate(scores)]
        rows = [row_values(weights, row) for row in range(2)]
        keep(weights)
        return [[_total(row[i : i + terms]) for i in range(0, len(row), terms)] for row in rows]

    def add_first(self, scores: Sequence[Value], keep: Keep) -> None:
        """The block that `restart` has seen."""
        self._sums.set(list(map(_total, self._weigh(scores, keep))))

    def add(self, scores: Sequence[Value], keep: Keep, output: Registers) -> None:
        """A further block. `output` is rescaled if the references rise."""
        old, sums, runs = self._references.get(), self._sums.get(), self._weigh(scores, keep)
        self._sums.set(list(map(sum, runs, sums)))
        with when(ptx.any_lane(reduce(ptx.fmax, runs[0] + runs[1]) > self.units.limit)):
            new = list(map(ptx.fmax, self._peaks(scores), old))
            factors = [ptx.exp2((old[row] - new[row]) * self.units.outer) for row in range(2)]
            output.set([value * factors[row_of(i)] for i, value in enumerate(output.get())])
            self._references.set(new)
            rescaled = map(operator.mul, sums, factors)
            self._sums.set(list(map(sum, self._weigh(scores, keep), rescaled)))

    def state(self) -> list[tuple[Value, Value]]:
        return list(zip(self._references.get(), self._sums.get(), strict=True))

    def normaliser(self, state: tuple[Value, Value]) -> tuple[Value, Value]:
        """For a finished row, the factor of its output and its log-sum-exp."""
        reference, total = state[0], ptx.lanes_reduce(operator.add, state[1], 4)
        lse = ptx.fma(ptx.log2(total), math.log(2), reference * self.units.to_natural)
        return select(total == 0, 0.0, ptx.reciprocal(total)), lse


def _total(values: Sequence[Value]) -> Value:
    return reduce(operator.add, values)


def add_sink(factor: Value, lse: Value, sink: Value) -> tuple[Value, Value]:
    """`normaliser`'s results with one more logit in the denominator."""
    larger = ptx.fmax(ptx.fmax(lse, sink), -ptx.FLOAT_MAX)
    keys = ptx.exp2((lse - larger) * ptx.LOG2_E)
    total = keys + ptx.exp2((sink - larger) * ptx.LOG2_E)
    share = select(total == 0, 0.0, keys * ptx.reciprocal(total))
    return factor * share, ptx.fma(ptx.log2(total), math.log(2), larger)
