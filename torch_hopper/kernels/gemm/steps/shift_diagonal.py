"""Adds a multiple of the identity."""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import select, when
from ..tile import OutputTile, thread_column
from .step import Step


class ShiftDiagonal(Step[parts.ShiftDiagonal]):
    def apply(self, tile: OutputTile) -> None:
        work, tiling, shift = tile.work, self.spec.tiling, self.part.shift
        depth = work.row - work.column
        has_diagonal = (depth > -tiling.rows) & (depth < tiling.columns)
        with when(has_diagonal & (shift != 0.0) & (work.takes_addends != 0)):
            for strip, row in zip(tile.accumulators, self.consumer.rows, strict=True):
                distance = work.row + row + (ptx.lane_index() >> 2) - thread_column(work)
                places = map(accumulator_place, range(tiling.columns // 2))
                strip.set(
                    [
                        select(distance == right - down, value + shift, value)
                        for value, (down, right) in zip(strip.get(), places, strict=True)
                    ]
                )


def accumulator_place(index: int) -> tuple[int, int]:
    """Its row and column, from those of the thread's first."""
    return 8 * (index >> 1 & 1), 8 * (index >> 2) + (index & 1)
