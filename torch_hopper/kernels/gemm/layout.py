"""How TMA finds the tiles of one of a GEMM's matrices."""

from ...specs.gemm.kernels import Gemm
from ...specs.gemm.parts import Matrix
from ..common import tma
from ..common.dsl import Int64, TensorMap, Value, select
from ..common.segments import FAR, WRAP
from .work import Work


class Layout:
    """After the dense and the strided dimension comes the batch or the group, and then the half."""

    def __init__(self, spec: Gemm, is_operand: bool, halves: int = 1, splits: Value = 1) -> None:
        """Each part of a K that has `splits` takes a batch of its own."""
        self._spec, self._halves, self._splits = spec, halves, splits
        # A's rows need no clipping: what they add to the next group's is never stored.
        self._is_clipped = spec.scheduler.divides == ("k" if is_operand else "m")

    def describe(
        self, matrix: Matrix, dense: Value, strided: Value, box: tuple[int, int]
    ) -> TensorMap:
        """`dense` and the box's columns count 16-bit units, whatever the dtype."""
        if self._is_clipped:
            extents = [dense, FAR, strided + 1, FAR + 1]
            strides = [matrix.stride, matrix.stride, WRAP - Int64(matrix.stride)]
        else:
            extents = [dense, strided, self._spec.problem.batches * self._splits]
            strides = [matrix.stride, matrix.batch_stride]
        if self._halves > 1:
            extents, strides = [*extents, self._halves], [*strides, matrix.half_stride]
        # The descriptor of an absent matrix is never used, but needs an address.
        address = select(matrix.address != 0, matrix.address, self._spec.a.matrix.address)
        return tma.tile_map(address, extents, strides, *box)

    def coordinates(self, work: Work, strided: Value, half: Value = 0) -> list[Value]:
        """All but the dense one."""
        if self._is_clipped:
            outer = [strided + (FAR - work.group_end), work.group_end, FAR]
        elif isinstance(self._splits, int):
            outer = [strided, work.batch]
        else:
            outer = [strided, work.batch * self._splits + work.split]
        return outer + [half] * (self._halves > 1)
