"""An operand whose blocks of K lie one after the other."""

from ....specs.gemm.kernels import BLOCK_BYTES
from ...common import tma
from ...common.dsl import Value
from ...common.kernel import Maps
from ..work import Work
from .tma_loader import TmaLoader


class BlockedLoader(TmaLoader):
    def tensor_maps(self) -> Maps:
        matrix, units = self.part.matrix, BLOCK_BYTES // 2
        extents = units, self._size, self.spec.problem.k >> 7
        strides, rows = (matrix.stride, matrix.batch_stride), self.box_rows
        return {self._name: tma.tile_map(matrix.address, extents, strides, rows, units)}

    def place(self, work: Work, block: Value, half: int, row: Value) -> tuple[Value, list[Value]]:
        return 0, [self.position(work) + row, (work.first_k >> 7) + block]
