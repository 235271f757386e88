"""Adds up the summaries of each row of logits. A warp takes one row."""

import math
import operator
from collections.abc import Callable
from typing import TypeVar

from ...specs.gemm.parts import LOGIT_TILE, STATISTICS, SUMMARY_BYTES
from ...specs.loss.kernels import METRICS, RowTotals, TokenLosses, TokenStatistics
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, cta_index, loop, select, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from ..gemm.logits import FAR_BELOW, counted_rows, exponent, reference_of, softcap_derivative

_WARPS, _LOADS = 8, 4
_SMALLEST_FACTOR = 2.0**-20
_Spec = TypeVar("_Spec", bound=RowTotals)


class _RowTotalsKernel(Kernel[_Spec]):
    def launch(self) -> Launch:
        return Launch(ptx.ceil_div(self.spec.summaries.rows, _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        given = self.spec.summaries
        self.row, self.is_writer = cta_index() * _WARPS + ptx.warp_index(), ptx.lane_index() == 0
        await_earlier_kernels()
        with when(self.row < given.rows):
            self.counts = self.row < counted_rows(given.counted)
            self.token, self.target = (
                ptx.load("global", ptx.advanced(at, (self.row, 4)), Int32)[0]
                for at in (given.order, given.targets)
            )
            self.has_target = self.counts & (self.target >= 0)
            words = 1 + self.spec.has_metrics
            address = ptx.advanced(given.picked, (self.row, 4 * words))
            self.picked, *self.earlier = ptx.load("global", address, Float32, words)
            self.finish(self._largest())

    def _largest(self, end: Value | None = None) -> Value:
        largest = Var(Float32(-ptx.FLOAT_MAX))
        self.each_summary(1, lambda top: largest.set(ptx.fmax(largest.get(), top)), end)
        return ptx.lanes_reduce(ptx.fmax, largest.get(), 32)

    def each_summary(self, words: int, take: Callable[..., None], end: Value | None = None) -> None:
        """Those of this lane before the tile `end`, and then some that are of no logits."""
        tiles = ptx.ceil_div(self.spec.summaries.vocabulary, LOGIT_TILE)
        row = ptx.advanced(self.spec.summaries.address, (self.row, tiles * SUMMARY_BYTES))
        tiles = tiles if end is None else end
        empty = list(map(Float32, (-ptx.FLOAT_MAX, 0, 0, 0)))[:words]
        for first in loop(ptx.lane_index(), select(self.counts, tiles, 0), 32 * _LOADS):
            address = ptx.advanced(row, (first, SUMMARY_BYTES))
            for summary in [
                ptx.load_over("global", address, empty, first + i < tiles, i * SUMMARY_BYTES)
                for i in range(0, 32 * _LOADS, 32)
            ]:
                take(*summary)

    def finish(self, row_max: Value) -> None:
        raise NotImplementedError

    def write_statistics(
        self, row_max: Value, log_sum: Value, entropy: Value, logit_sum: Value
    ) -> None:
        results = {
            "shift": row_max,
            "log_sum": log_sum,
            "picked": select(self.has_target, self.picked - row_max, 0.0),
            "entropy": entropy,
            "total": ptx.fma(row_max, -Float32(self.spec.summaries.vocabulary), logit_sum),
        }
        names = METRICS if self.spec.has_metrics else STATISTICS
        if self.spec.has_metrics:
            is_largest = self.has_target & (self.picked == row_max)
            earlier = self._largest(select(is_largest, self.target // LOGIT_TILE, 0))
            is_first = self.picked > ptx.fmax(earlier, *self.earlier)
            results["is_top1"] = select(is_largest & is_first, Float32(1), 0.0)
        address = ptx.advanced(self.spec.out, (self.token, 4 * len(names)))
        for index, name in enumerate(names):
            value = select(self.counts, results[name], 0.0)
            ptx.store("global", address, [value], self.is_writer, 4 * index)


class TokenStatisticsKernel(_RowTotalsKernel[TokenStatistics]):
    def finish(self, row_max: Value) -> None:
        sums = Registers(3, Float32(0))

        def add(top: Value, powers: Value, weighted: Value, logits: Value) -> None:
            distance = ptx.fmax_nan(top - row_max, FAR_BELOW)
            share = ptx.exp2(distance * ptx.LOG2_E)
            terms = share * powers, share * ptx.fma(powers, distance, weighted), logits
            sums.set(list(map(operator.add, sums.get(), terms)))

        self.each_summary(4, add)
        powers, weighted, logits = (ptx.lanes_reduce(operator.add, x, 32) for x in sums.get())
        log_sum = ptx.log2(powers) * math.log(2)
        entropy = ptx.fma(weighted, -ptx.reciprocal(powers), log_sum)
        self.write_statistics(row_max, log_sum, entropy, logits)


class TokenLossesKernel(_RowTotalsKernel[TokenLosses]):
    def finish(self, row_max: Value) -> None:
        spec, words = self.spec, 4 if self.spec.has_metrics else 2
        sums = Registers(words - 1, Float32(0))
        self.each_summary(words, lambda _, *x: sums.set(list(map(operator.add, sums.get(), x))))
        others, *metrics = (ptx.lanes_reduce(operator.add, x, 32) for x in sums.get())
        reference = reference_of(spec.references, spec.raised, self.row, self.counts, True)
        at_target, at_max = (ptx.exp2(exponent(x, reference)) for x in (self.picked, row_max))
        total = others + select(self.has_target, at_target, 0.0)
        log_sum = ptx.fmax_nan(ptx.log2(total * ptx.reciprocal(at_max)), 0.0) * math.log(2)
        lse, count = row_max + log_sum, ptx.load("global", spec.summaries.counted.address, Int32)[0]
        share = select(spec.is_mean != 0, ptx.reciprocal(Float32(count)), 1.0)
        if spec.has_metrics:
            weighted, logits = metrics
            of_target = at_target * ptx.fmax(exponent(self.picked, reference), FAR_BELOW)
            weighted += select(self.has_target, of_target, 0.0)
            bits = ptx.fmax_nan(ptx.fma(weighted, -ptx.reciprocal(total), ptx.log2(total)), 0.0)
            self.write_statistics(row_max, log_sum, bits * math.log(2), logits)
        else:
            loss = log_sum - select(self.has_target, self.picked - row_max, math.nan)
            loss = select(self.counts, (loss + spec.z_loss * lse * lse) * share, 0.0)
            ptx.store("global", ptx.advanced(spec.out, (self.token, 4)), [loss], self.is_writer)

        # The gradient is `weight * p`, less 1 at the target. There it must not cancel.
        weight = ptx.fma(2 * spec.z_loss, lse, 1.0)
        weight = select(ptx.fabs(weight) < _SMALLEST_FACTOR, _SMALLEST_FACTOR, weight)
        factor = weight * share * spec.logit_scale * ptx.reciprocal(total)
        ptx.store("global", ptx.advanced(spec.factors, (self.row, 4)), [factor], self.is_writer)
        element = ptx.fma(total, (weight - 1.0) * ptx.reciprocal(weight), -others)
        derivative = softcap_derivative(self.picked, ptx.reciprocal(spec.softcap))
        element *= select(spec.softcap > 0, derivative, 1.0)
        matrix = spec.exponentials
        address = ptx.advanced(matrix.address, (self.row, matrix.stride), (self.target, 2))
        bits = ptx.pack([element] * 2, "bfloat16")[0]
        ptx.store_element(address, bits, 2, self.is_writer & self.has_target)
