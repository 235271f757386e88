"""Adds a vector to each row."""

import operator

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Int32, Value, instruction, select, when
from ..tile import OutputTile, column_pairs, thread_column
from ..work import Work
from .step import Step


class Bias(Step[parts.Bias]):
    combine = operator.add

    def _is_added(self, work: Work) -> Value:
        return (self.part.vectors.address != 0) & (work.takes_addends != 0)

    def _addresses(self, work: Work, column: Value, size: Value) -> list[Value]:
        """For each half."""
        vectors = self.part.vectors
        first = ptx.advanced(vectors.address, (work.batch, vectors.batch_stride), (column, size))
        return [first, first + vectors.half_stride][: self.spec.b.halves]

    def begin(self, work: Work) -> None:
        column = work.column + 8 * ptx.lane_index()
        with when(self._is_added(work) & (column < self.spec.problem.n)):
            size = select(self.part.is_float32 != 0, Int32(4), 2)
            for address in self._addresses(work, column, size):
                instruction("prefetch.global.L1 [$0];", address)

    def apply(self, tile: OutputTile) -> None:
        def add(dtype: str) -> None:
            first = thread_column(tile.work)
            addresses = self._addresses(tile.work, first, ITEM_BYTES[dtype])[: tile.halves]
            pairs = column_pairs(self.spec, addresses, self.spec.problem.n - first, dtype)
            tile.update_columns(self.combine, pairs)

        with when(self._is_added(tile.work)):
            self.by_dtype(self.part.is_float32, add)
