"""The six largest products of fp32 numbers' bf16 pieces.

The tensor cores truncate, so a long sum in them drifts. The product of the high pieces therefore
starts anew in each block, and is added to the total while the five small products run. Those have
an accumulator of their own, in which a drift counts 256 times less.
"""

import operator
from dataclasses import replace

from ....specs.gemm import float32
from ....specs.gemm.float32 import PIECE_BLOCK
from ...common import wgmma
from ...common.dsl import Float32, Value, loop, minimum
from ...common.wgmma import Operand, Registers
from .main_loop import MainLoop

_HIGH, _MIDDLE, _LOW = range(3)
_SMALL_PRODUCTS = (
    (_LOW, _HIGH),
    (_HIGH, _LOW),
    (_MIDDLE, _MIDDLE),
    (_MIDDLE, _HIGH),
    (_HIGH, _MIDDLE),
)
_RUN = 16
"""After so many blocks, the small products' sum is added too."""


def _piece(operand: Operand, index: int) -> Operand:
    tile = operand.tile
    tile = tile.from_row(PIECE_BLOCK * index) if operand.k_is_rows else tile.from_panel(index)
    return replace(operand, tile=tile, used=PIECE_BLOCK)


class PiecesLoop(MainLoop[float32.PiecesLoop]):
    @property
    def is_busy(self) -> bool:
        return True

    @property
    def has_spare_registers(self) -> bool:
        return False

    def accumulate(self, blocks: Value) -> list[Registers]:
        read, released = self.consumer.read, self.consumer.released
        total, large, small = (self.new_accumulator() for _ in range(3))

        def start(result: Registers, stage: Value, pieces: tuple[int, int]) -> None:
            a, b = map(_piece, self.operands(stage, 0), pieces)
            wgmma.start_mma(result, a, b, *self.dtypes, accumulate=result is small)

        def promote(terms: Registers) -> None:
            total.set(list(map(operator.add, total.get(), terms.get())))
            total.pin()

        for first in loop(0, blocks, _RUN):
            small.fill(Float32(0))
            small.pin()
            for index in loop(first, minimum(first + _RUN, blocks)):
                stage = read.wait_full()
                read.advance()
                start(large, stage, (_HIGH, _HIGH))
                wgmma.finish(pending=1)
                self.cta.stages.release(released, index > first)
                start(small, stage, _SMALL_PRODUCTS[0])
                wgmma.finish(large, pending=1)
                promote(large)
                for pieces in _SMALL_PRODUCTS[1:]:
                    start(small, stage, pieces)
            wgmma.finish(small)
            self.cta.stages.release(released)
            promote(small)
        return [total]

    def finish(self, accumulators: list[Registers]) -> None:
        """`accumulate` leaves no MMA running."""
