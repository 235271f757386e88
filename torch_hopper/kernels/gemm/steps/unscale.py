"""Turns the sums of fp32 numbers' scaled pieces into those of the numbers.

Scaled, the largest numbers overflow, and an infinity's pieces give NaN. Such sums are rare, so a
warp computes them again without the tensor cores.
"""

import math

from ....specs.gemm import float32
from ....specs.gemm.float32 import PIECE_BLOCK, PIECE_SCALE, PIECES, Strided
from ...common import ptx
from ...common.dsl import Float32, Float64, Value, loop, minimum, select, when
from ...common.wgmma import Registers, column_of, row_of
from ..tile import OutputTile, thread_column
from ..work import Work
from .step import Step

_AT_ONCE = 16


def _are_finite(values: list[Value]) -> Value:
    return ptx.tree_reduce(ptx.fmax_nan, list(map(ptx.fabs, values))) < math.inf


class Unscale(Step[float32.Unscale]):
    def apply(self, tile: OutputTile) -> None:
        tile.update(lambda value: ptx.rounded_mul(value, PIECE_SCALE**-2))
        (strip,) = tile.accumulators
        for first in range(0, len(strip), _AT_ONCE):
            values, part = strip.get(), slice(first, first + _AT_ONCE)
            with when(ptx.any_lane(~_are_finite(values[part]))):
                pairs = zip(values[part], self._plain_sums(tile.work, first), strict=True)
                values[part] = [select(_are_finite([old]), old, new) for old, new in pairs]
                strip.set(values)

    def _plain_sums(self, work: Work, first: int) -> list[Value]:
        """Of this thread's accumulators from `first` on."""

        def line(operand: Strided, index: Value, count: Value) -> Value:
            place = (work.batch, operand.batch_stride), (minimum(index, count - 1), operand.stride)
            return ptx.advanced(operand.address, *place)

        def elements(lines: dict[int, Value], operand: Strided, k: Value) -> dict[int, Value]:
            addresses = {i: ptx.advanced(at, (k, operand.k_stride)) for i, at in lines.items()}
            return {i: Float64(ptx.load("global", at, Float32)[0]) for i, at in addresses.items()}

        a, b, (m, n, _, _) = self.part.a, self.part.b, self.spec.problem
        indices = range(first, first + _AT_ONCE)
        top = work.row + self.consumer.rows[0] + (ptx.lane_index() >> 2)
        rows = {i: line(a, top + 8 * i, m) for i in (0, 1)}
        columns = {i: line(b, thread_column(work) + i, n) for i in map(column_of, indices)}
        sums, start = Registers(_AT_ONCE, Float64(0)), ptx.unsigned_divmod(work.first_k, PIECES)[0]
        for k in loop(start, minimum(start + work.blocks * PIECE_BLOCK, self.part.k)):
            left, right = elements(rows, a, k), elements(columns, b, k)
            terms = (left[row_of(i)] * right[column_of(i)] for i in indices)
            sums.set([total + term for total, term in zip(sums.get(), terms, strict=True)])
        return list(map(Float32, sums.get()))
