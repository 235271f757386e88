"""One warp's sum over K."""

from cutlass import Float32, Int32

from ...specs.base import INT8
from ..common import ptx, wgmma
from ..common.control import Value, loop
from ..common.sync import Cursor
from ..common.wgmma import Operand, Registers, column_of, row_of
from .stages import Stages


class MainLoop:
    def __init__(self, stages: Stages, warp: Value) -> None:
        """`warp` counts among those that share a tile."""
        self._stages, self._spec, self._tiling = stages, stages.spec, stages.spec.tiling
        self.read, self.released = Cursor(stages.ring), Cursor(stages.ring)
        self._first_strip = (warp >> 2) * self._tiling.strips
        self.rows = [64 * (self._first_strip + i) + 16 * (warp & 3) for i in range(self._tiling.strips)]
        """This warp's first row in each of its strips."""

    def _accumulator(self) -> Registers:
        zero = Int32(0) if self._spec.a_dtype in INT8 else Float32(0)
        return Registers(self._tiling.columns // 2, zero)

    def _start(self, result: Registers, stage: Value, strip: int, accumulate: bool) -> None:
        spec, (a, b), index = self._spec, self._stages.operands(stage), self._first_strip + strip
        a = a.from_panel(index) if spec.a_transposed else a.from_row(64 * index)
        operands = Operand(a, spec.a_transposed), Operand(b, spec.b_transposed)
        wgmma.start_product(result, *operands, spec.a_dtype, spec.b_dtype, accumulate=accumulate)

    def start(self, blocks: Value) -> list[Registers]:
        """The sums of each strip, which are valid after `finish`."""
        if self._spec.promotes:
            return self._promoted(blocks)
        sums = [self._accumulator() for _ in self.rows]

        def step(accumulate: bool) -> None:
            stage = self.read.wait_full()
            self.read.advance()
            for strip, result in enumerate(sums):
                self._start(result, stage, strip, accumulate)

        step(accumulate=False)
        for _ in loop(1, blocks):
            step(accumulate=True)
            wgmma.finish(pending=len(sums))
            self._stages.release(self.released)
        return sums

    def finish(self, sums: list[Registers]) -> None:
        if not self._spec.promotes:
            wgmma.finish(*sums)
            self._stages.release(self.released)

    def _promoted(self, blocks: Value) -> list[Registers]:
        """One warpgroup adds its block's result while the other's product runs."""
        sums, partial = [wgmma.accumulator(self._tiling.columns) for _ in self.rows], self._accumulator()
        for _ in loop(0, blocks):
            for strip, total in enumerate(sums):
                # Waiting again keeps the compiler from starting a product before it has added the
                # previous one, for which there are no registers.
                stage = self.read.wait_full()
                self._start(partial, stage, strip, accumulate=False)
                factors = self._row_factors(stage, strip) if self._spec.scales_blocks else None
                wgmma.finish(partial)
                terms = list(map(Float32, partial.get()))
                if self._spec.scaling == "columns":
                    terms = self._scale_columns(stage, terms)
                if total is sums[-1]:
                    ptx.sync_warp()
                    self._stages.release(self.released)
                total.set(
                    [
                        ptx.fma(term, factors[row_of(i)], value) if factors else value + term
                        for i, (term, value) in enumerate(zip(terms, total.get(), strict=True))
                    ]
                )
                total.pin()
            self.read.advance()
        return sums

    def _row_factors(self, stage: Value, strip: int) -> list[Value]:
        scales = self._stages.scales(stage)
        address = scales + 4 * (self.rows[strip] + (ptx.lane_index() >> 2))
        factors = [ptx.load("shared", address, Float32, offset=offset)[0] for offset in (0, 32)]
        if self._spec.scaling == "columns":
            return factors
        shared = ptx.load("shared", scales, Float32, offset=4 * self._tiling.rows)[0]
        return [factor * shared for factor in factors]

    def _scale_columns(self, stage: Value, terms: list[Value]) -> list[Value]:
        address = self._stages.scales(stage) + 4 * self._tiling.rows + 8 * (ptx.lane_index() & 3)
        offsets = (4 * column_of(i) for i in range(0, len(terms), 4))
        pairs = [ptx.load("volatile.shared", address, Float32, 2, offset=offset) for offset in offsets]
        return [term * pairs[i >> 2][i & 1] for i, term in enumerate(terms)]
