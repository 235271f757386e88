"""Each block of K is added to a second accumulator.

One warpgroup adds while the other's MMA runs, which leaves it about 250 cycles. So addresses,
barriers and scales are all seen to during its own MMAs, and never between two of them.

A piece is what one MMA covers: a strip, or under a gate one half of it.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...common import ptx, wgmma
from ...common.dsl import Boolean, Float32, Int32, Value, loop, when
from ...common.mma import Accumulator
from ...common.wgmma import Registers
from .main_loop import Declared, MainLoop


class PromotingLoop(MainLoop[Declared]):
    @property
    def has_spare_registers(self) -> bool:
        return False

    def accumulate(self, blocks: Value) -> list[Registers]:
        read, released = self.consumer.read, self.consumer.released
        assert not self.consumer.deferred
        halves, width = self.spec.b.halves, self.spec.tile_width
        totals = [Accumulator(width) for _ in range(halves * len(self.consumer.rows))]
        partial, descriptors = self.new_accumulator(halves), Registers(2, Int32(0))

        def prepare() -> None:
            descriptors.set([operand.descriptor for operand in self.operands(read.stage, 0)])
            descriptors.pin()

        read.wait_full()
        prepare()
        for index in self.indices(blocks):
            stage, prepared = read.stage, descriptors.get()
            read.advance()
            for piece, total in enumerate(totals):
                strip, half = divmod(piece, halves)
                a, b = self.operands(stage, strip)
                a = replace(a, prepared=prepared[0] + (a.tile.offset(64 * strip, 0) >> 4))
                b = replace(b, prepared=prepared[1] + (b.tile.offset(width * half, 0) >> 4))
                wgmma.start_mma(partial, a, b, *self.dtypes, accumulate=False)
                if total is totals[0]:
                    self.open_stage(stage)
                    self.cta.stages.release(released, index > 0)
                if total is totals[-1]:
                    with when(self.has_next(index, blocks)):
                        read.wait_full()
                    prepare()
                wgmma.finish(partial)
                # A branch keeps the compiler from starting the next MMA first, for which there are
                # no registers.
                splits = self.spec.raster.splits
                with when(ptx.compute("setp.gt.s32", Boolean, splits, 0, pure=False)):
                    total.set(self.promoted(total.get(), list(map(Float32, partial.get())), piece))
        strips = [Registers(halves * width // 2, Float32(0)) for _ in self.consumer.rows]
        for first, joined in zip(range(0, len(totals), halves), strips, strict=True):
            joined.set(x for total in totals[first : first + halves] for x in total.get())
        return strips

    def indices(self, blocks: Value) -> Iterator[Value]:
        return loop(0, blocks)

    def has_next(self, index: Value, blocks: Value) -> Value:
        """Runs during the block's last MMA."""
        return index + 1 < blocks

    def finish(self, accumulators: list[Registers]) -> None:
        self.cta.stages.release(self.consumer.released)

    def open_stage(self, stage: Value) -> None:
        """Runs during the stage's first MMA."""

    def promoted(self, totals: list[Value], terms: list[Value], piece: int) -> list[Value]:
        return [total + term for total, term in zip(totals, terms, strict=True)]
