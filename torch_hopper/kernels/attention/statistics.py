"""How each query's log-sum-exp and delta reach the main loop of a backward kernel.

Where queries are columns, each statistic travels with its stream, Q or dO, and both stay until the
end of their step. A coarse log-sum-exp travels as 0, and flags its stage.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

from ...specs.attention.kernels import AttentionBackward
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, instruction, select, thread_index, when
from ..common.register_tiles import Fragment, PerColumn, PerRow, RegisterTile
from ..common.shared import Arena
from ..common.wgmma import Registers, column_of, row_of
from .corrections import is_coarse, load_corrections, write_corrections
from .delta import start_row
from .masks.mask import Mask
from .work import Block, Work


def meet_twin(warp: Value) -> None:
    """Waits for the warp that has the same rows, in `wide_steps.py`."""
    instruction("bar.sync $0, 64;", 1 + (warp & 3))


class BlockStatistics(NamedTuple):
    offsets: Fragment | float
    """What each query's scores have yet to lose from their base-2 powers."""
    deltas: Fragment | float
    has_coarse: Value


def _offset(lse: Value) -> Value:
    """It is finite, as in the forward."""
    return ptx.fmax(lse * ptx.LOG2_E, -ptx.FLOAT_MAX)


class Statistics:
    def open_tile(self, work: Work, warp: Value) -> None:
        pass

    def read(self, stage: Value) -> BlockStatistics:
        raise NotImplementedError

    def corrected(self, scores: RegisterTile, block: Block, factor: Value) -> RegisterTile:
        """For a block that has coarse queries. `factor` turns a score into a power of 2."""
        raise NotImplementedError

    def operands(self, which: int, stage: Value) -> tuple[Value, Value] | None:
        """One more slice for the MMA of S (0) or of dP (1)."""
        return None


class RowStatistics(Statistics):
    """The kernel for dQ runs first. It computes them, and leaves them for the others."""

    def __init__(self, spec: AttentionBackward, mask: Mask) -> None:
        self._spec, self._mask = spec, mask

    def open_tile(self, work: Work, warp: Value) -> None:
        started: Iterable[Callable[[], tuple[Value, Value]]] = (
            start_row(self._spec, work.batch, work.head, work.row_origin + row, row < work.rows)
            for row in work.thread_rows(warp)
        )
        has_twin = self._spec.tiling.twins > 1
        started = started if has_twin else list(started)  # two wide rows do not fit the registers
        lses, deltas = zip(*(finish() for finish in started), strict=True)
        if has_twin:
            meet_twin(warp)  # which writes the same, but first clears the corrections
        has_coarse = ptx.any_lane(is_coarse(lses[0]) | is_coarse(lses[1]))
        self._shifts, offsets = Registers(2, Float32(0)), Registers(2, Float32(0))
        offsets.set([_offset(select(is_coarse(lse), 0.0, lse)) for lse in lses])
        with when(has_coarse):
            warps_rows = work._replace(row=work.row + 16 * warp)
            write_corrections(self._spec, self._mask, warps_rows, work.rows)
            loaded = [
                load_corrections(
                    self._spec, work.batch, work.head, work.row_origin + row, row < work.rows
                )
                for row in work.thread_rows(warp)
            ]
            self._shifts.set([row_max for row_max, _ in loaded])
            offsets.set(PerRow(offsets.get()) + PerRow(log_sum for _, log_sum in loaded))
        self._tile = BlockStatistics(PerRow(offsets.get()), PerRow(deltas), has_coarse)

    def read(self, stage: Value) -> BlockStatistics:
        return self._tile

    def corrected(self, scores: RegisterTile, block: Block, factor: Value) -> RegisterTile:
        return scores - PerRow(self._shifts.get())


class ColumnStatistics(Statistics):
    def __init__(self, spec: AttentionBackward) -> None:
        self._spec, self.block, self.stages = spec, spec.tiling.block, spec.tiling.stages

    def corrected(self, scores: RegisterTile, block: Block, factor: Value) -> RegisterTile:
        work, first, results = block.work, block.thread_column, list(scores)
        place, unit = (
            (work.batch, block.query_head, work.column_origin + first),
            ptx.reciprocal(-factor),
        )
        for index in (index for index in range(len(results)) if row_of(index) == 0):
            exists = column_of(index) < work.columns - first
            row_max, log_sum = load_corrections(self._spec, *place, exists, column_of(index))
            for element in (index, index + 2):
                results[element] = ptx.fma(log_sum, unit, results[element] - row_max)
        return RegisterTile(results)

    def write_lse(self, stage: Value, queries: list[Value], values: list[Value]) -> None:
        flag = Int32(ptx.any_lane(reduce(operator.or_, map(is_coarse, values))))
        self.write(0, stage, queries, [select(is_coarse(lse), 0.0, lse) for lse in values], flag)

    def write_delta(self, stage: Value, queries: list[Value], values: list[Value]) -> None:
        self.write(1, stage, queries, values, 0)

    def write(
        self, which: int, stage: Value, queries: list[Value], values: list[Value], flag: Value
    ) -> None:
        raise NotImplementedError


class LoadedStatistics(ColumnStatistics):
    """Every thread loads those of its columns. The last bit of each offset is the stage's flag."""

    def __init__(self, arena: Arena, spec: AttentionBackward) -> None:
        super().__init__(spec)
        self._count = 1 if spec.gradients == "v" else 2
        self._memory = arena.take(4 * self.block * self.stages * self._count)

    def _address(self, which: int, stage: Value) -> Value:
        return self._memory + (which * self.stages + stage) * (4 * self.block)

    def write(
        self, which: int, stage: Value, queries: list[Value], values: list[Value], flag: Value
    ) -> None:
        for query, value in zip(queries, values, strict=True):
            stored = value if which else ptx.as_bits(_offset(value)) & -2 | flag
            ptx.store(
                "shared", self._address(which, stage) + 4 * query, [stored], query < self.block
            )

    def read(self, stage: Value) -> BlockStatistics:
        offsets = PerColumn.load(self._address(0, stage), self.block)
        deltas = PerColumn.load(self._address(1, stage), self.block) if self._count == 2 else 0.0
        has_coarse = ptx.any_lane(ptx.as_bits(offsets.values[0]) & 1 != 0)
        return BlockStatistics(offsets, deltas, has_coarse)


class FoldedStatistics(ColumnStatistics):
    """One more slice of each MMA subtracts them, which takes less of shared memory's time.

    A query's 16 bytes hold both, each as three bf16 terms that sum to it exactly, and the stage's
    flag. The constant left operand picks one of them with halves, as the MMA reads them twice.
    """

    def __init__(self, arena: Arena, spec: AttentionBackward) -> None:
        super().__init__(spec)
        self._terms = arena.take(16 * self.block * self.stages, 128)
        self._pickers, self._scale = arena.take(256, 128), spec.scale
        thread = thread_index()
        with when(thread < 16):
            halves = ptx.pack(list(map(Float32, (0.5, 0.5, 0.5, 0))), "bfloat16")
            words = [
                select(thread >> 3 == which, word, Int32(0)) for which in (0, 1) for word in halves
            ]
            ptx.store("shared", self._pickers + 16 * thread, words)
            ptx.fence_async_proxy()

    def write(
        self, which: int, stage: Value, queries: list[Value], values: list[Value], flag: Value
    ) -> None:
        for query, value in zip(queries, values, strict=True):
            # All scores of a query that sees nothing are hidden, so any finite number will do.
            rest = (
                -value
                if which
                else select(value == -math.inf, 0.0, value * ptx.reciprocal(-self._scale))
            )
            terms = []
            for _ in range(3):
                terms.append(ptx.as_float(ptx.as_bits(rest) & -65536))
                rest -= terms[-1]
            address, words = (
                self._terms + 16 * (stage * self.block + query),
                [*terms, Float32(flag)],
            )
            ptx.store("shared", address, ptx.pack(words, "bfloat16"), query < self.block, 8 * which)
        ptx.fence_async_proxy()

    def operands(self, which: int, stage: Value) -> tuple[Value, Value]:
        return self._pickers + 128 * which, self._terms + 16 * self.block * stage

    def read(self, stage: Value) -> BlockStatistics:
        """Nothing is left to subtract."""
        word = ptx.load("shared", self.operands(0, stage)[1], Int32, offset=4)[0]
        return BlockStatistics(0.0, 0.0, ptx.any_lane(word & -65536 != 0))
