"""The last kernel that prepares a `BitMask`: it runs the mask function on the cells that need it.

The function is data, so this is an interpreter, of `specs/attention_bytecode.py`. A warp takes
32 x 32 scores: the queries and the keys that one lane of four holds in an MMA's result. A lane has
one query, and an accumulator for each key. So the lane's results are a word of bits with queries as
rows, and the warp's votes are the words with keys as rows.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ...specs import attention as specs
from ...specs.attention_bytecode import OPCODES, SLOTS, SOURCES
from ...specs.attention_parts import CELL, PARTIAL
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Uint32,
    Value,
    Var,
    cta_count,
    cta_index,
    either,
    loop,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers
from .cell_tables import CellTables
from .operations import ELEMENT_BYTES, OPERATIONS, load_element

_WARPS = 4
_SLOT_BYTES = 4 * 32 * 32 * _WARPS
_SHARED_BYTES = SLOTS * _SLOT_BYTES + 2048
_UNARY = ("abs", "to_float", "to_int")


def _place(index: Value, quarter: Value) -> Value:
    """Within a cell, of one of the 32 columns that a lane of four holds."""
    return 8 * (index >> 1) + (index & 1) + 2 * quarter


def _switch(index: Value, cases: Sequence[Callable[[], None]], first: int = 0) -> None:
    if len(cases) == 1:
        return cases[0]()
    half = len(cases) // 2
    lower, upper = (cases[:half], first), (cases[half:], first + half)
    return either(
        index < first + half, partial(_switch, index, *lower), partial(_switch, index, *upper)
    )


class MaskBits(Kernel[specs.MaskBits]):
    def launch(self) -> Launch:
        return Launch(self.spec.ctas, 32 * _WARPS, _SHARED_BYTES, ctas_per_sm=2)

    def run(self, maps: Maps) -> None:
        spec, arena = self.spec, Arena(size=_SHARED_BYTES)
        self._slots = arena.take(SLOTS * _SLOT_BYTES) + 16 * thread_index()
        self._code, self._tensors = (
            self._in_shared(arena, table) for table in (spec.code, spec.tensors)
        )
        ptx.sync_threads()
        await_earlier_kernels()
        self._sides = [CellTables(spec.cells, spec.problem, side) for side in (False, True)]
        count = ptx.load("global", spec.pending, Int32)[0]
        for task in loop(cta_index(), 4 * count, cta_count()):
            address = ptx.advanced(spec.pending, (1 + (task >> 2), 4))
            self._write_bits(ptx.load("global", address, Int32)[0], task & 3, ptx.warp_index())
        # The last CTAs have had the least to do.
        first, warps = (cta_count() - 1 - cta_index()) * _WARPS + ptx.warp_index(), cta_count() * 4
        for tables in self._sides:
            for line in loop(first, tables.lines, warps):
                _write_rank(tables, line)

    @staticmethod
    def _in_shared(arena: Arena, table: Sequence[Value]) -> Value:
        """Arguments cannot be indexed at run time."""
        address = arena.take(8 * len(table))
        with when(thread_index() == 0):
            for index in range(0, len(table), 2):
                words = [Int32(x >> shift) for x in table[index : index + 2] for shift in (0, 32)]
                ptx.store("shared", address, words, offset=8 * index)
        return address

    def _write_bits(self, cell: Value, query_quarter: Value, key_quarter: Value) -> None:
        spec, (by_query, by_key), lane = self.spec, self._sides, ptx.lane_index()
        state = ptx.load("global", ptx.advanced(spec.cells.states, (cell, 4)), Int32)[0]
        line, column = ptx.unsigned_divmod(cell, by_query.columns)
        mask, row = ptx.unsigned_divmod(line, by_query.rows)
        batch, head = ptx.unsigned_divmod(mask, spec.cells.heads)
        query = row * CELL + _place(lane, query_quarter)
        keys = [column * CELL + _place(index, key_quarter) for index in range(32)]
        positions = {"batch": [batch] * 32, "head": [head] * 32, "query": [query] * 32, "key": keys}
        values = Registers(32, Int32(1))
        for index in loop(0, select(state == PARTIAL, spec.instructions, 0)):
            self._execute(values, positions, *ptx.load("shared", self._code + 8 * index, Int32, 2))
        of_query, of_key = Int32(0), Int32(0)
        for index, (value, key) in enumerate(zip(values.get(), keys, strict=True)):
            is_visible = (value != 0) & (query < spec.problem.queries) & (key < spec.problem.keys)
            of_query |= select(is_visible, Int32(1) << index, 0)
            of_key = select(lane == index, ptx.ballot(is_visible), of_key)
        for tables, cell_at, own, other, word in (
            (by_query, (line, column), query_quarter, key_quarter, of_query),
            (by_key, (mask * by_key.rows + column, row), key_quarter, query_quarter, of_key),
        ):
            place = _place(lane, own)
            ptx.store("global", tables.bits(*cell_at, place, other) + (place >> 1 & 4), [word])

    def _execute(
        self, values: Registers, positions: dict[str, list[Value]], code: Value, literal: Value
    ) -> None:
        operands, slot = Registers(32, literal), self._slots + literal * _SLOT_BYTES
        quads = [(first, first * 4 * 32 * _WARPS) for first in range(0, 32, 4)]

        def fetch(source: str) -> None:
            if source == "slot":
                loaded = (ptx.load("shared", slot, Int32, 4, offset=at) for _, at in quads)
                operands.set([word for words in loaded for word in words])
            elif source in positions:
                operands.set(positions[source])

        def perform(opcode: str) -> None:
            kind, _, name = opcode.partition(" ")
            if kind == "take":
                values.set(operands.get())
            elif kind == "save":
                for first, offset in quads:
                    ptx.store("shared", slot, values.get()[first : first + 4], offset=offset)
            elif kind == "load":
                values.set(self._gathered(literal, values.get(), name))
            else:
                values.set(list(map(partial(_on_bits, kind, name), values.get(), operands.get())))

        _switch(code >> 8, [partial(fetch, source) for source in SOURCES])
        _switch(code & 255, [partial(perform, opcode) for opcode in OPCODES])

    def _gathered(self, tensor: Value, offsets: list[Value], dtype: str) -> list[Value]:
        low, high = ptx.load("shared", self._tensors + 8 * tensor, Int32, 2)
        base, size = Int64(high) << 32 | Int64(Uint32(low)), ELEMENT_BYTES[dtype]
        addresses = (ptx.compute("mad.wide.u32", Int64, offset, size, base) for offset in offsets)
        values = [load_element(address, dtype) for address in addresses]
        return list(map(ptx.as_bits, values)) if "float" in dtype else values


def _on_bits(kind: str, name: str, *words: Value) -> Value:
    operands = words[: 1 if name in _UNARY else 2]
    result = OPERATIONS[kind][name](*map(ptx.as_float if kind == "float" else Int32, operands))
    return ptx.as_bits(result) if isinstance(result, Float32) else Int32(result)


def _write_rank(tables: CellTables, line: Value) -> None:
    """Counts the rows of its mask that come before it, and enters it at that place."""
    row, lane, rank = ptx.unsigned_divmod(line, tables.rows)[1], ptx.lane_index(), Var(Int32(0))
    own = ptx.load("global", tables.header(line), Int32)[0]
    for first in loop(0, tables.rows, 32):
        other = first + lane
        address, exists = tables.header(line - row + other), other < tables.rows
        count = ptx.load_over("global", address, [Int32(-1)], exists)[0]
        rank.add(ptx.population_count(ptx.ballot(count + Int32(other < row) > own)))
    ptx.store("global", tables.header(line - row + rank.get()), [row], lane == 0, offset=4)
