"""The first two kernels that prepare a `BitMask`. In both, a warp takes one row.

`BlockStates` spreads a user's lists of blocks, of any size, over a grid. From that, `CellLists`
lists the cells of each row and of each column, and notes those that need bits.
"""

from ...specs.attention import masks as specs
from ...specs.attention.parts import CELL, CLIPPED, EMPTY, FULL, PARTIAL
from ..common import ptx
from ..common.dsl import (
    Int32,
    Value,
    Var,
    cta_index,
    either,
    instruction,
    loop,
    minimum,
    select,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from .cell_tables import CellTables

_WARPS = 4


def _warp() -> Value:
    await_earlier_kernels()
    return cta_index() * _WARPS + ptx.warp_index()


def _lanes_before(votes: Value) -> Value:
    return ptx.population_count(votes & ~ptx.shift_left(-1, ptx.lane_index()))


class BlockStates(Kernel[specs.BlockStates]):
    def launch(self) -> Launch:
        grid = self.spec.grid
        return Launch(ptx.ceil_div(grid.batches * grid.heads * grid.rows, _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        spec, grid, row, lane = self.spec, self.spec.grid, _warp(), ptx.lane_index()
        ptx.store("global", spec.pending, [0], (row == 0) & (lane == 0))
        with when(row < grid.batches * grid.heads * grid.rows):
            states = ptx.advanced(grid.states, (row, 4 * grid.columns))
            counts = [
                ptx.load(
                    "global", ptx.advanced(listed.counts, (row, 4)), Int32, 1, listed.counts != 0
                )[0]
                for listed in (spec.partial, spec.full)
            ]
            for column in loop(lane, grid.columns, 32):
                ptx.store("global", ptx.advanced(states, (column, 4)), [EMPTY])
            lists = zip((spec.partial, spec.full), counts, (spec.partial_state, FULL), strict=True)
            for listed, count, state in lists:
                ptx.sync_warp()
                for index in loop(lane, minimum(count, listed.width), 32):
                    entry = ptx.advanced(listed.columns, (row, 4 * listed.width), (index, 4))
                    column = ptx.load("global", entry, Int32)[0]
                    exists = (column >= 0) & (column < grid.columns)
                    ptx.store("global", ptx.advanced(states, (column, 4)), [state], exists)


class CellLists(Kernel[specs.CellLists]):
    def __init__(self, spec: specs.CellLists) -> None:
        super().__init__(spec)
        self._sides = [CellTables(spec.cells, spec.problem, side) for side in (False, True)]

    def launch(self) -> Launch:
        return Launch(ptx.ceil_div(sum(side.lines for side in self._sides), _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        line, lines = _warp(), self._sides[0].lines
        either(
            line < lines, lambda: self._list(line, False), lambda: self._list(line - lines, True)
        )

    def _list(self, line: Value, transposed: bool) -> None:
        """Keys are listed backwards: the nearest, which often have the largest scores, first."""
        tables, lane, count = self._sides[transposed], ptx.lane_index(), Var(Int32(0))
        mask, row = ptx.unsigned_divmod(line, tables.rows)
        with when(line < tables.lines):
            for first in loop(0, tables.columns, 32):
                column = first + lane if transposed else tables.columns - 1 - first - lane
                state = Var(Int32(EMPTY))
                with when(first + lane < tables.columns):
                    state.set(self._state(mask, *(row, column)[:: -1 if transposed else 1]))
                is_listed = state.get() != EMPTY
                votes = ptx.ballot(is_listed)
                address = tables.entry(line, count.get() + _lanes_before(votes))
                ptx.store("global", address, [column * CELL + state.get()], is_listed)
                count.add(ptx.population_count(votes))
                if not transposed:
                    self._note(line * tables.columns + column, state.get(), column >= 0)
            ptx.store("global", tables.header(line), [count.get()], lane == 0)
            past_the_end, is_empty = tables.columns * CELL + CLIPPED, count.get() == 0
            ptx.store("global", tables.entry(line, 0), [past_the_end], is_empty & (lane == 0))

    def _state(self, mask: Value, row: Value, column: Value) -> Value:
        """Of a cell, from the blocks that it touches."""
        grid, problem, seen = self.spec.grid, self.spec.problem, Var(Int32(0))
        batch, head = ptx.unsigned_divmod(mask, self.spec.cells.heads)
        source = minimum(batch, grid.batches - 1) * grid.heads + minimum(head, grid.heads - 1)

        def blocks(cell: Value, length: Value, size: Value) -> tuple[Value, Value]:
            last = minimum(cell * CELL + CELL, length) - 1
            return ptx.unsigned_divmod(cell * CELL, size)[0], ptx.unsigned_divmod(last, size)[0] + 1

        for i in loop(*blocks(row, problem.queries, grid.block_queries)):
            states = ptx.advanced(grid.states, (source * grid.rows + i, 4 * grid.columns))
            for j in loop(*blocks(column, problem.keys, grid.block_keys)):
                state = ptx.load("global", ptx.advanced(states, (j, 4)), Int32)[0]
                seen.set(seen.get() | Int32(1) << state)
        is_inside = (row * CELL + CELL <= problem.queries) & (column * CELL + CELL <= problem.keys)
        state = select(seen.get() == 1 << FULL, select(is_inside, FULL, CLIPPED), PARTIAL)
        return select(seen.get() == 1 << EMPTY, EMPTY, state)

    def _note(self, cell: Value, state: Value, exists: Value) -> None:
        spec, votes = self.spec, ptx.ballot(state >= PARTIAL)
        ptx.store("global", ptx.advanced(spec.cells.states, (cell, 4)), [state], exists)
        text, reserves = (
            "@$3 atom.global.add.u32 $0, [$1], $2;",
            (ptx.lane_index() == 0) & (votes != 0),
        )
        first = instruction(
            text, spec.pending, ptx.population_count(votes), reserves, updated=[Int32(0)]
        )[0]
        address = ptx.advanced(spec.pending, (1 + ptx.uniform(first) + _lanes_before(votes), 4))
        ptx.store("global", address, [cell], state >= PARTIAL)
