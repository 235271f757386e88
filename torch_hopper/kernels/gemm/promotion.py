"""One warp's sum over K, where each block of K is scaled and added to a second accumulator.

One warpgroup adds while the other's product runs, which leaves it about 250 cycles. So addresses,
barriers and scales are all seen to during its own products, and never between two of them.
"""

from collections.abc import Callable
from dataclasses import replace

from cutlass import Boolean, Float32, Int32

from ..common import ptx, wgmma
from ..common.control import Value, loop, when
from ..common.wgmma import Registers, column_of, row_of
from .main_loop import MainLoop


class PromotingLoop(MainLoop):
    def start(self, blocks: Value, meanwhile: Callable[[], None] | None = None) -> list[Registers]:
        assert meanwhile is None
        dtypes = self._spec.a_dtype, self._spec.b_dtype
        sums = [wgmma.accumulator(self._tiling.columns) for _ in self.rows]
        partial, descriptors = self._accumulator(), Registers(2, Int32(0))

        def prepare() -> None:
            descriptors.set([operand.descriptor for operand in self._operands(self.read.stage, 0)])
            descriptors.pin()

        self.read.wait_full()
        prepare()
        for index in loop(0, blocks):
            stage, prepared = self.read.stage, descriptors.get()
            self.read.advance()
            for strip, total in enumerate(sums):
                a, b = self._operands(stage, strip)
                a = replace(a, prepared=prepared[0] + (a.tile.offset(64 * strip, 0) >> 4))
                b = replace(b, prepared=prepared[1])
                wgmma.start_product(partial, a, b, *dtypes, accumulate=False)
                if total is sums[0]:
                    factors = self._row_factors(stage)
                    self._stages.release(self.released, index > 0)
                if total is sums[-1]:
                    with when(index + 1 < blocks):
                        self.read.wait_full()
                    prepare()
                wgmma.finish(partial)
                # A branch keeps the compiler from starting the next product first, for which there
                # are no registers.
                splits = self._stages.raster.splits
                with when(ptx.compute("setp.gt.s32", Boolean, splits, 0, pure=False)):
                    self._add(total, partial, factors[2 * strip : 2 * strip + 2], stage)
        return sums

    def finish(self, sums: list[Registers]) -> None:
        self._stages.release(self.released)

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

    def _row_factors(self, stage: Value) -> list[Value]:
        """Of this thread's rows. They include a scale that all columns share."""
        if not self._spec.scales_blocks:
            return []
        first = self._stages.scales(stage)
        own = first + 4 * (self.rows[0] + (ptx.lane_index() >> 2))
        offsets = [256 * strip + half for strip in range(len(self.rows)) for half in (0, 32)]
        scales = [ptx.load("shared", own, Float32, offset=offset)[0] for offset in offsets]
        if self._spec.scaling == "columns":
            return scales
        shared = ptx.load("shared", first, Float32, offset=4 * self._tiling.rows)[0]
        return [scale * shared for scale in scales]

    def _scale_columns(self, stage: Value, terms: list[Value]) -> list[Value]:
        address = self._stages.scales(stage) + 4 * self._tiling.rows + 8 * (ptx.lane_index() & 3)
        offsets = (4 * column_of(i) for i in range(0, len(terms), 4))
        pairs = [
            ptx.load("volatile.shared", address, Float32, 2, offset=offset) for offset in offsets
        ]
        return [term * pairs[i >> 2][i & 1] for i, term in enumerate(terms)]
