"""Multiplies by the scales of 8-bit operands."""

import operator
from collections.abc import Iterable

from ....specs.base import FLOAT8
from ....specs.gemm import parts
from ....specs.gemm.parts import Scales
from ...common import ptx
from ...common.dsl import Float32, Value, minimum, select, when
from ...common.wgmma import row_of
from ..scales import of_group, scale_address
from ..tile import OutputTile, column_pairs, thread_column
from ..work import Work
from .step import Step


def _load(scales: Scales, index: Value, size: Value) -> Value:
    return ptx.load("global", scale_address(scales, minimum(index, size - 1)), Float32)[0]


class Dequantize(Step[parts.Dequantize]):
    def _columns(self, work: Work) -> Scales:
        return of_group(self.part.columns, self.spec, work)

    def begin(self, work: Work) -> None:
        problem, lane = self.spec.problem, ptx.lane_index()
        # Where each column has a scale, this load only brings the tile's into the L1.
        self._shared = _load(self._columns(work), work.column + 8 * lane, problem.n)
        self._rows = [
            [_load(self.part.rows, work.row + (lane >> 2) + row + i, problem.m) for i in (0, 8)]
            for row in self.consumer.rows
        ]

    def overlap(self, work: Work) -> None:
        columns, first = self._columns(work), thread_column(work)
        remaining = select(columns.stride != 0, self.spec.problem.n - first, 0)
        address = ptx.advanced(columns.address, (first, 4))
        self._pairs: Iterable = column_pairs(self.spec, [address], remaining, "float32")
        if self.spec.a.dtype in FLOAT8 and self.consumer.can_hold_back:
            self._pairs = list(self._pairs)  # loaded now, where there are registers for them

    def apply(self, tile: OutputTile) -> None:
        varies = self.part.columns.stride != 0
        for strip, scales in zip(tile.accumulators, self._rows, strict=True):
            factors = [scale * select(varies, 1.0, self._shared) for scale in scales]
            strip.set([value * factors[row_of(i)] for i, value in enumerate(strip.get())])
        with when(varies):
            tile.update_columns(operator.mul, self._pairs)
