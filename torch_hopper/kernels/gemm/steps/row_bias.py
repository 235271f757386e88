"""Adds an element of a vector to each row."""

from ....specs.base import ITEM_BYTES
from ....specs.gemm import sparse
from ...common import ptx
from ...common.dsl import when
from ...common.wgmma import row_of
from ..tile import OutputTile
from .step import Step


class RowBias(Step[sparse.RowBias]):
    def apply(self, tile: OutputTile) -> None:
        def add(dtype: str) -> None:
            size = ITEM_BYTES[dtype]
            for strip, top in zip(tile.accumulators, self.consumer.rows, strict=True):
                row = tile.work.row + top + (ptx.lane_index() >> 2)
                address, left = ptx.advanced(vector, (row, size)), self.spec.problem.m - row
                words = (
                    ptx.load_element("global", address, size, left > i, size * i) for i in (0, 8)
                )
                terms = [ptx.unpack([word], dtype)[0] for word in words]
                strip.set([value + terms[row_of(i)] for i, value in enumerate(strip.get())])

        vector = self.part.vectors.address
        with when((vector != 0) & (tile.work.takes_addends != 0)):
            self.by_dtype(self.part.is_float32, add)
