"""One warp's sum over K."""

from collections.abc import Callable

from cutlass import Float32, Int32

from ...specs.base import INT8
from ..common import ptx, wgmma
from ..common.control import Value, loop
from ..common.sync import Cursor
from ..common.wgmma import Operand, Registers
from .stages import Stages

_EARLY_BLOCKS = 5


class MainLoop:
    def __init__(self, stages: Stages, warp: Value) -> None:
        """`warp` counts among those that share a tile."""
        self._stages, self._spec, self._tiling = stages, stages.spec, stages.spec.tiling
        self.read, self.released = Cursor(stages.ring), Cursor(stages.ring)
        self._first_strip = (warp >> 2) * self._tiling.strips
        self.rows = [
            64 * (self._first_strip + i) + 16 * (warp & 3) for i in range(self._tiling.strips)
        ]
        """This warp's first row in each of its strips."""

    def _accumulator(self) -> Registers:
        zero = Int32(0) if self._spec.a_dtype in INT8 else Float32(0)
        return Registers(self._tiling.columns // 2, zero)

    def _operands(self, stage: Value, strip: int) -> tuple[Operand, Operand]:
        spec, index = self._spec, self._first_strip + strip
        a, b = self._stages.operands(stage, for_wgmma=True)
        a = a.from_panel(index) if spec.a_transposed else a.from_row(64 * index)
        return Operand(a, spec.a_transposed), Operand(b, spec.b_transposed)

    def start(self, blocks: Value, meanwhile: Callable[[], None] | None = None) -> list[Registers]:
        """The sums of each strip, which are valid after `finish`.

        `meanwhile` runs a few blocks in.
        """
        sums = [self._accumulator() for _ in self.rows]
        dtypes = self._spec.a_dtype, self._spec.b_dtype

        def step(accumulate: bool) -> None:
            stage = self.read.wait_full()
            self.read.advance()
            for strip, result in enumerate(sums):
                operands = self._operands(stage, strip)
                wgmma.start_product(result, *operands, *dtypes, accumulate=accumulate)
                if accumulate and strip == 0:  # starting the next strip would delay the release
                    wgmma.finish(pending=1)
                    self._stages.release(self.released)

        def steps(first: Value, stop: Value) -> None:
            for _ in loop(first, stop):
                step(accumulate=True)

        step(accumulate=False)
        if meanwhile:
            steps(1, ptx.minimum(blocks, _EARLY_BLOCKS))
            meanwhile()
        steps(_EARLY_BLOCKS if meanwhile else 1, blocks)
        return sums

    def finish(self, sums: list[Registers]) -> None:
        wgmma.finish(*sums)
        self._stages.release(self.released)
