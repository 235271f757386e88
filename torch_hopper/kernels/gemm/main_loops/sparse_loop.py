"""All of K in one accumulator, by sparse WGMMAs.

Each takes 32 of K, and reads the positions of A's values from a register of two lanes in four.
So one word for each lane serves a block. It is loaded once the last block's MMAs have finished,
while the other warpgroup's still run.
"""

from ....specs.gemm import sparse
from ...common import ptx, wgmma
from ...common.dsl import Float32, Int32, Value, instruction, loop
from ...common.wgmma import Registers
from ..loaders.sparse_loader import metadata_tile
from .main_loop import MainLoop


class SparseLoop(MainLoop[sparse.SparseLoop]):
    @property
    def has_spare_registers(self) -> bool:
        return False

    def accumulate(self, blocks: Value) -> list[Registers]:
        consumer, result = self.consumer, self.new_accumulator()

        def step(accumulate: bool) -> None:
            stage = consumer.read.wait_full()
            consumer.read.advance()
            if accumulate:
                wgmma.finish()
                self.cta.stages.release(consumer.released)
            self._start_mma(result, stage, accumulate)

        step(accumulate=False)
        for _ in loop(1, blocks):
            step(accumulate=True)
        return [result]

    def _start_mma(self, result: Registers, stage: Value, accumulate: bool) -> None:
        tile = metadata_tile(self.cta.stages.operands(stage)[0])
        address = tile.lane_address(self.consumer.rows[0] >> 4, 0, 4 * ptx.lane_index())
        (a, b), count, name = (
            self.operands(stage, 0),
            len(result),
            ptx.PTX_TYPES[self.dtypes[0]],
        )
        opcode = f"wgmma.mma_async.sp.sync.aligned.m64n{2 * count}k32.f32.{name}.{name}"
        lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for half in (0, 1):
            lines += (
                a.describe("a", f"${count}", 16 * half),
                b.describe("b", f"${count + 1}", 32 * half),
            )
            flags = f"{half}, {int(accumulate or half)}, 1, 1, 0, 0"
            lines.append(f"{opcode} {{{ptx.operand_list(0, count)}}}, a, b, ${count + 2}, {flags};")
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        inputs = a.descriptor, b.descriptor, *ptx.load("shared", address, Int32)
        if accumulate:
            result.set(instruction(text, *inputs, updated=result.get()))
        else:
            result.set(instruction(text, *inputs, outputs=[Float32] * count))
