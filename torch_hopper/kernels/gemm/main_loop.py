"""One warp's sum over K."""

from collections.abc import Callable

from cutlass import Boolean, Float32, Int32

from ...specs.base import INT8
from ..common import ptx, wgmma
from ..common.control import Value, loop, when
from ..common.sync import Cursor
from ..common.wgmma import Operand, Registers, column_of, row_of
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

    def _start(self, result: Registers, stage: Value, strip: int, accumulate: bool) -> None:
        spec, (a, b), index = self._spec, self._stages.operands(stage), self._first_strip + strip
        a = a.from_panel(index) if spec.a_transposed else a.from_row(64 * index)
        operands = Operand(a, spec.a_transposed), Operand(b, spec.b_transposed)
        wgmma.start_product(result, *operands, spec.a_dtype, spec.b_dtype, accumulate=accumulate)

    def start(self, blocks: Value, meanwhile: Callable[[], None] | None) -> list[Registers]:
        """The sums of each strip, which are valid after `finish`.

        `meanwhile` runs a few blocks in.
        """
        if self._spec.promotes:
            return self._promoted(blocks)
        sums = [self._accumulator() for _ in self.rows]

        def step(accumulate: bool) -> None:
            stage = self.read.wait_full()
            self.read.advance()
            for strip, result in enumerate(sums):
                self._start(result, stage, strip, accumulate)

        def steps(first: Value, stop: Value) -> None:
            for _ in loop(first, stop):
                step(accumulate=True)
                wgmma.finish(pending=len(sums))
                self._stages.release(self.released)

        step(accumulate=False)
        if meanwhile:
            steps(1, ptx.minimum(blocks, _EARLY_BLOCKS))
            meanwhile()
        steps(_EARLY_BLOCKS if meanwhile else 1, blocks)
        return sums

    def finish(self, sums: list[Registers]) -> None:
        if not self._spec.promotes:
            wgmma.finish(*sums)
            self._stages.release(self.released)

    def _promoted(self, blocks: Value) -> list[Registers]:
        """One warpgroup adds its block's result while the other's product runs.

        Nothing between two products may wait for shared memory, so scales are read a block ahead.
        """
        sums, partial = (
            [wgmma.accumulator(self._tiling.columns) for _ in self.rows],
            self._accumulator(),
        )
        factors = Registers(2 * len(sums) * self._spec.scales_blocks, Float32(0))
        factors.set(self._row_factors(self._load_scales(self.read.wait_full())))
        for index in loop(0, blocks):
            stage = self.read.stage
            self.read.advance()
            for strip, total in enumerate(sums):
                self._start(partial, stage, strip, accumulate=False)
                if total is sums[-1]:
                    with when(index + 1 < blocks):
                        self.read.wait_full()
                    scales = self._load_scales(self.read.stage)
                wgmma.finish(partial)
                # A branch keeps the compiler from starting the next product first, for which there
                # are no registers.
                with when(
                    ptx.compute("setp.gt.s32", Boolean, self._stages.raster.splits, 0, pure=False)
                ):
                    self._add(total, partial, factors.get()[2 * strip : 2 * strip + 2], stage)
            factors.set(self._row_factors(scales))
            self._stages.release(self.released)
        return sums

    def _add(
        self, total: Registers, partial: Registers, factors: list[Value], stage: Value
    ) -> None:
        terms = list(map(Float32, partial.get()))
        if self._spec.scaling == "columns":
            terms = self._scale_columns(stage, terms)
        pairs = enumerate(zip(terms, total.get(), strict=True))
        total.set(
            [
                ptx.fma(x, factors[row_of(i)], value) if factors else value + x
                for i, (x, value) in pairs
            ]
        )

    def _load_scales(self, stage: Value) -> list[Value]:
        """Of this thread's rows, and then the one that all columns share."""
        if not self._spec.scales_blocks:
            return []
        first = self._stages.scales(stage)
        own = first + 4 * (self.rows[0] + (ptx.lane_index() >> 2))
        offsets = [256 * strip + half for strip in range(len(self.rows)) for half in (0, 32)]
        rows = [ptx.load("shared", own, Float32, offset=offset)[0] for offset in offsets]
        is_shared = self._spec.scaling == "blocks"
        return rows + (
            ptx.load("shared", first, Float32, offset=4 * self._tiling.rows) if is_shared else [1.0]
        )

    @staticmethod
    def _row_factors(scales: list[Value]) -> list[Value]:
        return [scale * scales[-1] for scale in scales[:-1]]

    def _scale_columns(self, stage: Value, terms: list[Value]) -> list[Value]:
        address = self._stages.scales(stage) + 4 * self._tiling.rows + 8 * (ptx.lane_index() & 3)
        offsets = (4 * column_of(i) for i in range(0, len(terms), 4))
        pairs = [
            ptx.load("volatile.shared", address, Float32, 2, offset=offset) for offset in offsets
        ]
        return [term * pairs[i >> 2][i & 1] for i, term in enumerate(terms)]
