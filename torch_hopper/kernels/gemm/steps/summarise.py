"""Reduces each row of a tile of logits to a few numbers."""

import math
import operator
from collections.abc import Sequence
from typing import TypeVar

from ....specs.gemm import parts
from ....specs.gemm.parts import SUMMARY_BYTES
from ...common import ptx
from ...common.dsl import Float32, Value, select, when
from ...common.wgmma import Registers, column_of, row_of, row_values
from ..logits import FAR_BELOW
from ..tile import thread_column
from ..work import Work
from .logit_step import LogitStep, Token

Declared = TypeVar("Declared", bound=parts.Summarise)


def row_sum(values: Sequence[Value]) -> Value:
    return ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, values), 4)


class Summarise(LogitStep[Declared]):
    def apply_to_strip(self, strip: Registers, tokens: list[Token], work: Work) -> None:
        totals, maxima = self.totals(strip, work), self.maxima(strip, work)
        self.near_targets(tokens, lambda: self.pick(strip, tokens))
        for row, token in enumerate(tokens):
            sums, weighted = [Float32(0)] * 2, [Float32(0)] * 2
            for i, logit in enumerate(row_values(strip.get(), row)):
                distance = ptx.fmax_nan(logit - maxima[row], FAR_BELOW)
                power = ptx.exp2(distance * ptx.LOG2_E)
                sums[i & 1] += power
                weighted[i & 1] = ptx.fma(power, distance, weighted[i & 1])
            self.write(token, work, [maxima[row], row_sum(sums), row_sum(weighted), totals[row]])

    def _fill_past_end(self, strip: Registers, work: Work, fill: float) -> None:
        with when(work.column + self.spec.tile_width > self.spec.problem.n):
            remaining, values = self.spec.problem.n - thread_column(work), enumerate(strip.get())
            strip.set([select(remaining > column_of(i), x, fill) for i, x in values])

    def totals(self, strip: Registers, work: Work) -> list[Value]:
        self._fill_past_end(strip, work, 0.0)  # an infinite input has made NaN there
        return [row_sum(row_values(strip.get(), row)) for row in range(2)]

    def maxima(self, strip: Registers, work: Work) -> list[Value]:
        """They are above -inf. First it hides the columns past the end."""
        self._fill_past_end(strip, work, -math.inf)
        rows = ([-ptx.FLOAT_MAX, *row_values(strip.get(), row)] for row in range(2))
        return [ptx.lanes_reduce(ptx.fmax, ptx.tree_reduce(ptx.fmax, row), 4) for row in rows]

    def pick(self, strip: Registers, tokens: list[Token]) -> None:
        picked = [[value] for value in self.at_targets(strip, tokens)]
        for row, token in enumerate(tokens if self.part.has_metrics else ()):
            earlier = Float32(-math.inf)
            for i, logit in enumerate(strip.get()):
                if row_of(i) == row:
                    earlier = select(column_of(i) < token.target, ptx.fmax(earlier, logit), earlier)
            picked[row].append(ptx.lanes_reduce(ptx.fmax, earlier, 4))
        for token, words in zip(tokens, picked, strict=True):
            holds_target = (
                (token.target >= 0)
                & (token.target < self.spec.tile_width)
                & (token.target & 6 == 0)
            )
            address = ptx.advanced(self.part.picked, (token.row, 4 * len(words)))
            ptx.store("global", address, words, holds_target)

    def write(self, token: Token, work: Work, words: list[Value], first: int = 0) -> None:
        width, n = self.spec.tile_width, self.spec.problem.n
        steps = (
            (token.row, ptx.ceil_div(n, width) * SUMMARY_BYTES),
            (ptx.ceil_div(work.column, width), SUMMARY_BYTES),
        )
        is_stored = token.exists & (work.column < n) & (ptx.lane_index() & 3 == 0)
        ptx.store("global", ptx.advanced(self.part.summaries, *steps), words, is_stored, 4 * first)
