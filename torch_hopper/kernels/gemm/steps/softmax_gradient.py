"""Turns logits into their gradient, from those of a token's statistics."""

import math

from ....specs.gemm import parts
from ....specs.gemm.parts import STATISTICS
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, select
from ...common.wgmma import Registers, row_of
from ..logits import FAR_BELOW
from ..work import Work
from .logit_step import LogitStep, Token


class _Row:
    """A logit's gradient is `p * (factor + slope * log2(p)) + constant`, and more at the target."""

    def __init__(self, part: parts.SoftmaxGradient, token: Token) -> None:
        index = ptx.load(
            "global", ptx.advanced(part.order, (token.row, 4)), Int32, 1, token.exists
        )[0]

        def read(address: Value, name: str) -> Value:
            row = ptx.advanced(address, (index, 4 * len(STATISTICS)))
            return ptx.load("global", row, Float32, 1, token.exists, 4 * STATISTICS.index(name))[0]

        self.shift, log_sum, entropy = (
            read(part.statistics, n) for n in ("shift", "log_sum", "entropy")
        )
        of_log_sum, self.at_target, of_entropy, self.constant = (
            read(part.gradients, name) * part.scale for name in STATISTICS[1:]
        )
        self.offset = select(token.exists, log_sum * -ptx.LOG2_E, -math.inf)
        self.factor, self.slope = (
            ptx.fma(of_entropy, -entropy, of_log_sum),
            of_entropy * -math.log(2),
        )

    def gradient(self, logit: Value) -> Value:
        log = ptx.fmax_nan(ptx.fma(logit - self.shift, ptx.LOG2_E, self.offset), FAR_BELOW)
        return ptx.fma(ptx.exp2(log), ptx.fma(log, self.slope, self.factor), self.constant)


class SoftmaxGradient(LogitStep[parts.SoftmaxGradient]):
    def begin(self, work: Work) -> None:
        super().begin(work)
        self.first_column = self.part.first_column

    def apply_to_strip(self, strip: Registers, tokens: list[Token], work: Work) -> None:
        rows, through = [_Row(self.part, token) for token in tokens], self.through_softcap()
        extras = Registers(2, Float32(0))

        def find_extras() -> None:
            pairs = zip(rows, self.at_targets(strip, tokens), strict=True)
            extras.set([through(row.at_target, logit) for row, logit in pairs])

        self.near_targets(tokens, find_extras)
        strip.set([through(rows[row_of(i)].gradient(x), x) for i, x in enumerate(strip.get())])
        self.near_targets(
            tokens, lambda: self.change_targets(strip, tokens, lambda x, row: x + extras.get()[row])
        )
