"""Adds `beta` times C.

After a tile's last block of K, its part of C passes through the same stages, so that it needs no
memory of its own and arrives ahead of time.
"""

from collections.abc import Callable, Iterator
from functools import partial

from ....specs.base import HALVES, ITEM_BYTES
from ....specs.gemm import parts
from ....specs.gemm.kernels import BLOCK_BYTES
from ...common import ptx, tma
from ...common.dsl import Int32, Value, either, select, when
from ...common.kernel import Maps
from ...common.pipeline import Barrier, PipelineState
from ...common.shared import Tile
from ..layout import Layout
from ..part import Cta
from ..tile import OutputTile
from ..work import Work
from .step import Step


class Addend(Step[parts.Addend]):
    @property
    def _layout(self) -> Layout:
        return Layout(self.spec, is_operand=False)

    def tensor_maps(self) -> Maps:
        (m, n, _, _), box = self.spec.problem, (self.spec.tiling.rows, 64)
        width = select(self.part.is_float32 != 0, 2 * n, n)
        return {"addend": self._layout.describe(self.part.matrix, width, m, box)}

    @property
    def _narrow_dtype(self) -> str:
        return self.spec.a.dtype if self.spec.a.dtype in HALVES else "bfloat16"

    def by_dtype(self, is_float32: Value, action: Callable[[str], None]) -> None:
        either(is_float32 != 0, partial(action, "float32"), partial(action, self._narrow_dtype))

    def join(self, cta: Cta) -> None:
        super().join(cta)
        cta.epilogue_stages.append(self.stages)

    def _is_added(self, work: Work) -> Value:
        return (self.part.matrix.address != 0) & (work.takes_addends != 0)

    def _stage_columns(self, dtype: str) -> list[range]:
        """For each stage that C takes, the first columns of its panels."""
        tiling, width = self.spec.tiling, BLOCK_BYTES // ITEM_BYTES[dtype]
        step = self.cta.stages.size // (BLOCK_BYTES * tiling.rows) * width
        firsts = range(0, tiling.columns, step)
        return [range(first, min(first + step, tiling.columns), width) for first in firsts]

    def _panels(self, stage: Value, columns: range) -> Iterator[tuple[int, Tile]]:
        stages = self.cta.stages
        first = Tile(stages.memory + stage * stages.size, self.spec.tiling.rows, 64)
        return ((column, first.stage(index)) for index, column in enumerate(columns))

    def stages(self, work: Work) -> Value:
        wide, narrow = (len(self._stage_columns(x)) for x in ("float32", self._narrow_dtype))
        return select(
            self._is_added(work), select(self.part.is_float32 != 0, Int32(wide), narrow), 0
        )

    def load_panel(self, panel: Tile, work: Work, dense: Value, full: Barrier) -> None:
        outer = self._layout.coordinates(work, work.row)
        tma.load_tile(self.cta.maps["addend"], panel, outer, full, dense)

    def load(self, state: PipelineState, work: Work) -> None:
        def load(dtype: str) -> None:
            for columns in self._stage_columns(dtype):
                panels = list(self._panels(state.wait_empty(), columns))
                with when(ptx.elected()):
                    state.full.arrive_expecting(sum(panel.size for _, panel in panels))
                    for column, panel in panels:
                        dense = (work.column + column) * (ITEM_BYTES[dtype] // 2)
                        self.load_panel(panel, work, dense, state.full)
                state.advance()

        with when(self._is_added(work)):
            self.by_dtype(self.part.is_float32, load)

    def begin(self, work: Work) -> None:
        self.frees_turn = ptx.uniform(Int32(self._is_added(work))) == 0

    def apply(self, tile: OutputTile) -> None:
        with when(~self.frees_turn):
            self.by_dtype(self.part.is_float32, lambda dtype: self._add(tile, dtype))
            self.consumer.turns.hand_over()

    def _add(self, tile: OutputTile, dtype: str) -> None:
        consumer = self.consumer
        for columns in self._stage_columns(dtype):
            values = [strip.get() for strip in tile.accumulators]
            for column, panel in self._panels(consumer.read.wait_full(), columns):
                for strip, row in zip(values, consumer.rows, strict=True):
                    warp_rows = panel.from_row(row)
                    words = (
                        warp_rows.read_words() if dtype == "float32" else warp_rows.read_operand()
                    )
                    indices = range(column // 2, len(strip))  # a panel may pass the tile's end
                    for index, term in zip(indices, ptx.unpack(words, dtype), strict=False):
                        strip[index] = ptx.fma(term, self.part.beta, strip[index])
            for registers, added in zip(tile.accumulators, values, strict=True):
                registers.set(added)
                registers.pin()
            consumer.read.advance()
            ptx.finish_shared_accesses()
            self.cta.stages.release(consumer.released)
