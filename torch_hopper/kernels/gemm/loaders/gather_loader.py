"""An operand whose rows a list names. Hopper's TMA cannot gather, so two warps use `cp.async`.

Eight lanes copy 128 bytes of a row. Together the warps take eight rows at a time, so that each
thread keeps one place in the swizzle. Rows past the group's end become zeros.
"""

from collections.abc import Sequence
from functools import partial

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Int32, Int64, Value, instruction, loop, minimum, select
from ...common.kernel import await_earlier_kernels
from ...common.pipeline import PipelineState
from ...common.wgmma import Registers
from ..part import Cta
from ..work import Work
from .loader import Loader

_WARPS = 2
_BLOCKS_AHEAD = 4
"""Of indices along K. A load between copies returns only after them."""


class GatherLoader(Loader[parts.GatherLoader]):
    @property
    def is_busy(self) -> bool:
        return True

    def join(self, cta: Cta) -> None:
        super().join(cta)
        cta.stages.pipeline.add_producers(32 * _WARPS)
        cta.queue.add_readers(_WARPS)
        cta.producers += [partial(self._run, warp) for warp in range(_WARPS)]

    def _run(self, warp: int) -> None:
        self._state, lane = PipelineState(self.cta.stages.pipeline), ptx.lane_index()
        self._row, self._column = 4 * warp + (lane >> 3), 8 * (lane & 7)
        await_earlier_kernels()
        with self.cta.queue.each() as slot:
            work = self.cta.queue.read_uniform(slot)
            (self._along_k if self.part.transposed else self._along_m)(work, warp)
        instruction("cp.async.wait_all;")

    def _index(self, work: Work, row: Value) -> Value:
        """-1 past the group's end."""
        address = ptx.advanced(self.part.indices, (row, 4))
        return ptx.load_over("global", address, [Int32(-1)], row < work.group_end)[0]

    def _along_m(self, work: Work, warp: int) -> None:
        rows = range(0, self._shape.rows, 8)
        indices = [self._index(work, work.row + self._row + row) for row in rows]
        for block in loop(0, work.blocks):
            self._fill(indices, work.first_k + block * self.spec.block_k, self.spec.problem.k)

    def _along_k(self, work: Work, warp: int) -> None:
        """Each lane holds the index of one of its warp's 32 rows of a block."""
        lane, block_k = ptx.lane_index(), self.spec.block_k
        lane_row = work.first_k + 8 * (lane >> 2) + 4 * warp + (lane & 3)

        def indices_from(first: Value) -> list[Value]:
            return [
                self._index(work, lane_row + (first + i) * block_k) for i in range(_BLOCKS_AHEAD)
            ]

        due, coming = (Registers(_BLOCKS_AHEAD, Int32(0)) for _ in range(2))
        coming.set(indices_from(0))
        for first in loop(0, work.blocks, _BLOCKS_AHEAD):
            due.set(coming.get())
            coming.set(indices_from(first + _BLOCKS_AHEAD))
            for _ in loop(first, minimum(first + _BLOCKS_AHEAD, work.blocks)):
                held, *later = due.get()
                due.set([*later, held])
                indices = [ptx.shuffle(held, source + (lane >> 3)) for source in range(0, 32, 4)]
                self._fill(indices, self.position(work), self._size)

    def _fill(self, indices: Sequence[Value], first_column: Value, width: Value) -> None:
        """The next stage, from this thread's rows."""
        state, matrix, column = self._state, self.part.matrix, first_column + self._column
        tile = self.cta.stages.operands(state.wait_empty())[self._name == "b"]
        target, origin = (
            tile.lane_address(self._row, 0, 2 * self._column),
            matrix.address + 2 * Int64(column),
        )
        # With a constant stride, the compiler would keep all rows' 64-bit offsets, and spill.
        stride = select(column < width, Int32(matrix.stride), 0)
        for step, index in enumerate(indices):
            source = ptx.compute("mad.wide.u32", Int64, index, stride, origin)
            for panel in range(0, tile.columns, tile.panel):
                instruction(
                    f"cp.async.cg.shared.global [$0+{tile.offset(8 * step, panel)}],"
                    f" [$1+{2 * panel}], 16, $2;",
                    target,
                    source,
                    (index < 0) | (column + panel >= width),
                )
        instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", state.full.address)
        state.advance()
