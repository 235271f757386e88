"""Turns logits into the gradient of a cross-entropy, but for each row's factor and its target."""

import math

from ....specs.gemm import parts
from ....specs.gemm.parts import LARGEST_EXPONENT
from ...common import ptx
from ...common.dsl import Float32, Value, instruction, when
from ...common.wgmma import Registers, row_of
from ..logits import FAR_BELOW, exponent, ordered, reference_of
from ..work import Work
from .logit_step import Token
from .summarise import Summarise, row_sum


class Exponentiate(Summarise[parts.Exponentiate]):
    def apply_to_strip(self, strip: Registers, tokens: list[Token], work: Work) -> None:
        part, through = self.part, self.through_softcap()
        references = [
            reference_of(part.references, part.raised, token.row, token.exists, part.is_repeat != 0)
            for token in tokens
        ]
        if part.has_metrics:  # at once, to free their registers
            for token, total in zip(tokens, self.totals(strip, work), strict=True):
                self.write(token, work, [total], first=3)
        maxima = self.maxima(strip, work)

        def take_targets_out() -> None:
            self.pick(strip, tokens)
            self.change_targets(strip, tokens, lambda *_: Float32(-math.inf))

        self.near_targets(tokens, take_targets_out)
        sums, results = [[Float32(0)] * 2 for _ in tokens], []
        weighted = [[Float32(0)] * 2 for _ in tokens]
        for i, logit in enumerate(strip.get()):
            row = row_of(i)
            log = exponent(logit, references[row])
            log = ptx.fmax_nan(log, FAR_BELOW) if part.has_metrics else log
            power = ptx.exp2(log)
            sums[row][i & 1] += power
            if part.has_metrics:
                weighted[row][i & 1] = ptx.fma(power, log, weighted[row][i & 1])
            results.append(through(power, logit))
        strip.set(results)
        for row, (token, row_max) in enumerate(zip(tokens, maxima, strict=True)):
            self.write(token, work, [row_max, row_sum(sums[row])])
            if part.has_metrics:
                self.write(token, work, [row_sum(weighted[row])], first=2)
            overflows = exponent(row_max, references[row]) > LARGEST_EXPONENT
            with when(overflows & token.exists & (part.is_repeat == 0)):
                self._ask_for_repeat(token.row, row_max)

    def _ask_for_repeat(self, row: Value, row_max: Value) -> None:
        assert isinstance(self.spec.scheduler, parts.Counted)
        text, count = "red.global.max.s32 [$0], $1;", self.spec.scheduler.count.first + self._count
        instruction(text, ptx.advanced(self.part.raised, (row, 4)), ordered(ptx.as_bits(row_max)))
        instruction(text, self.part.repeat, count)
