"""The last kernel that prepares a `BitMask`: it runs the mask function on the cells that need it.

The function is data, so this is an interpreter, of `specs/attention/bytecode.py`. A warp takes
32 x 32 scores: the queries and the keys that one lane of four holds in an MMA's result. A lane has
one query, and an accumulator for each key. So the lane's results are a word of bits with queries as
rows, and their transpose has keys as rows. With 64 bits, it takes two rounds. In a narrow
instruction, a lane has one query and one key.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ...specs.attention import masks as specs
from ...specs.attention.bytecode import NARROW, OPCODES, SHORT_OPCODES, SOURCES
from ...specs.attention.nodes import LOAD_KINDS
from ...specs.attention.parts import CELL, PARTIAL
from ..common import ptx
from ..common.dsl import (
    Int32,
    Int64,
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
from .operations import (
    ELEMENT_BYTES,
    from_bits,
    joined,
    load_element,
    narrowed,
    operation_of,
    to_bits,
)

_WARPS = 4
_SLOT_BYTES = 4 * 32 * 32 * _WARPS
_UNARY = ("abs", "floor", "to_float", "to_double", "to_int")


def _place(index: Value, quarter: Value) -> Value:
    """Within a cell, of one of the 32 columns that a lane of four holds."""
    return 8 * (index >> 1) + (index & 1) + 2 * quarter


def _words_of(longs: Sequence[Value]) -> list[Value]:
    return [Int32(long >> shift) for long in longs for shift in (0, 32)]


def _transposed(word: Value) -> Value:
    """Of the matrix of 32 x 32 bits whose rows are the lanes' words."""
    for distance in (16, 8, 4, 2, 1):
        low = (2**32 - 1) // (2**distance + 1)  # the bits whose index lacks `distance`
        other, is_upper = ptx.shuffle(word, distance, "bfly"), ptx.lane_index() & distance != 0
        upper, lower = word & ~low | other >> distance & low, word & low | (other & low) << distance
        word = select(is_upper, upper, lower)
    return word


def _switch(index: Value, cases: Sequence[Callable[[], None]], first: int = 0) -> None:
    """The compiler makes a search tree of this chain. One written out takes more registers."""
    if first + 1 == len(cases):
        return cases[first]()
    return either(index == first, cases[first], partial(_switch, index, cases, first + 1))


class MaskBits(Kernel[specs.MaskBits]):
    @property
    def _shared_bytes(self) -> int:
        return self.spec.slots * _SLOT_BYTES + 2048

    def launch(self) -> Launch:
        spec = self.spec
        return Launch(spec.ctas, 32 * _WARPS, self._shared_bytes, ctas_per_sm=spec.ctas_per_sm)

    def run(self, maps: Maps) -> None:
        spec, arena = self.spec, Arena(size=self._shared_bytes)
        slots = arena.take(spec.slots * _SLOT_BYTES) + 16 * thread_index()
        memory = slots, _in_shared(arena, spec.code), _in_shared(arena, spec.tensors)
        ptx.sync_threads()
        await_earlier_kernels()
        long, short = (_Interpreter(spec, integer, *memory) for integer in (Int64, Int32))
        either(spec.is_long != 0, long.run, short.run)
        # The last CTAs have had the least to do.
        first = (cta_count() - 1 - cta_index()) * _WARPS + ptx.warp_index()
        for tables in short.sides:
            for line in loop(first, tables.lines, cta_count() * _WARPS):
                _write_rank(tables, line)


def _in_shared(arena: Arena, table: Sequence[Value]) -> Value:
    """Arguments cannot be indexed at run time."""
    address = arena.take(8 * len(table))
    with when(thread_index() == 0):
        for index in range(0, len(table), 2):
            ptx.store("shared", address, _words_of(table[index : index + 2]), offset=8 * index)
    return address


class _Interpreter:
    def __init__(
        self, spec: specs.MaskBits, integer: type, slots: Value, code: Value, tensors: Value
    ) -> None:
        self.spec, self._slots, self._code, self._tensors = spec, slots, code, tensors
        self._int, self._is_long = integer, integer is Int64
        self._keys = 16 if self._is_long else 32
        self.sides = [CellTables(spec.cells, spec.problem, side) for side in (False, True)]

    def run(self) -> None:
        """A CTA takes a quarter of a cell."""
        count = ptx.load("global", self.spec.pending, Int32)[0]
        for task in loop(cta_index(), 4 * count, cta_count()):
            address = ptx.advanced(self.spec.pending, (1 + (task >> 2), 4))
            self._write_bits(ptx.load("global", address, Int32)[0], task & 3, ptx.warp_index())

    def _write_bits(self, cell: Value, query_quarter: Value, key_quarter: Value) -> None:
        spec, (by_query, by_key), lane = self.spec, self.sides, ptx.lane_index()
        state = ptx.load("global", ptx.advanced(spec.cells.states, (cell, 4)), Int32)[0]
        line, column = ptx.unsigned_divmod(cell, by_query.columns)
        mask, row = ptx.unsigned_divmod(line, by_query.rows)
        batch, head = ptx.unsigned_divmod(mask, spec.cells.heads)
        query = row * CELL + _place(lane, query_quarter)
        key = column * CELL + _place(lane, key_quarter)
        positions = {"batch": batch, "head": head, "query": query, "key": key}
        visible = Var(Int32(0))
        for first in loop(0, 32, self._keys):
            narrow, wide = (Registers(count, self._int(1)) for count in (1, self._keys))
            for index in loop(0, select(state == PARTIAL, spec.instructions, 0)):
                words = ptx.load("shared", self._code + 8 * index, Int32, 2)
                either(
                    words[0] & NARROW != 0,
                    partial(self._execute, narrow, positions, None, *words),
                    partial(self._execute, wide, positions, (narrow, first), *words),
                )
            bits = (select(value != 0, Int32(1) << i, 0) for i, value in enumerate(wide.get()))
            visible.set(visible.get() | reduce(operator.or_, bits) << first)
        keys_exist = ptx.ballot(key < spec.problem.keys)
        of_query = select(query < spec.problem.queries, visible.get() & keys_exist, 0)
        of_key = _transposed(of_query)
        for tables, cell_at, quarter, other, word in (
            (by_query, (line, column), query_quarter, key_quarter, of_query),
            (by_key, (mask * by_key.rows + column, row), key_quarter, query_quarter, of_key),
        ):
            place = _place(lane, quarter)
            ptx.store("global", tables.bits(*cell_at, place, other) + (place >> 1 & 4), [word])

    def _execute(
        self,
        values: Registers,
        positions: dict[str, Value],
        narrow: tuple[Registers, Value] | None,
        code: Value,
        literal: Value,
    ) -> None:
        """A wide instruction also gets the `narrow` accumulator, and the lane of its first key."""
        count, slot = self._keys if narrow else 1, self._slots + literal * _SLOT_BYTES
        operands, length = Registers(count, self._int(0)), count * (1 + self._is_long)
        size = min(length, 4)
        quads = [(first, first * 4 * 32 * _WARPS) for first in range(0, length, size)]

        def fetch(source: str) -> None:
            if source == "slot":
                loaded = (ptx.load("shared", slot, Int32, size, offset=at) for _, at in quads)
                words = [word for quad in loaded for word in quad]
                operands.set(list(map(joined, words[::2], words[1::2])) if self._is_long else words)
            elif narrow and source == "key":  # a shuffle, so that no registers keep them all
                first = ptx.shuffle(positions["key"], narrow[1])
                operands.set([first + _place(index, 0) for index in range(count)])
            else:
                operands.set([positions.get(source, literal)] * count)

        def perform(opcode: str) -> None:
            kind, _, name = opcode.partition(" ")
            if kind == "take":
                values.set(operands.get())
            elif kind == "save":
                words = _words_of(values.get()) if self._is_long else values.get()
                for first, offset in quads:
                    ptx.store("shared", slot, words[first : first + size], offset=offset)
            elif kind == "load":
                values.set(self._gathered(literal, values.get(), name))
            elif kind != "spread":
                values.set(
                    list(map(partial(self._on_bits, kind, name), values.get(), operands.get()))
                )
            elif narrow and name == "key":
                values.set([self._of_lane(narrow[0].get()[0], narrow[1] + i) for i in range(count)])
            elif narrow:
                values.set(narrow[0].get() * count)

        _switch(code >> 8 & 255, [partial(fetch, source) for source in SOURCES])
        opcodes = OPCODES if self._is_long else SHORT_OPCODES
        _switch(code & 255, [partial(perform, opcode) for opcode in opcodes])

    def _of_lane(self, value: Value, lane: Value) -> Value:
        if self._is_long:
            return joined(*(ptx.shuffle(word, lane) for word in _words_of([value])))
        return ptx.shuffle(value, lane)

    def _gathered(self, tensor: Value, offsets: list[Value], dtype: str) -> list[Value]:
        base = joined(*ptx.load("shared", self._tensors + 8 * tensor, Int32, 2))
        addresses = (ptx.advanced(base, (offset, ELEMENT_BYTES[dtype])) for offset in offsets)
        return [to_bits(load_element(address, dtype)) for address in addresses]

    def _on_bits(self, kind: str, name: str, *words: Value) -> Value:
        if name in LOAD_KINDS:
            return self._int(to_bits(narrowed(from_bits(words[0], kind), name)))
        operands = (from_bits(word, kind) for word in words[: 1 if name in _UNARY else 2])
        return self._int(to_bits(operation_of(kind, name)(*operands)))


def _write_rank(tables: CellTables, line: Value) -> None:
    """Counts the rows of its mask that come before it, and enters it at that place."""
    row, lane, rank = ptx.unsigned_divmod(line, tables.rows)[1], ptx.lane_index(), Var(Int32(0))
    length = ptx.load("global", tables.header(line), Int32)[0]
    for first in loop(0, tables.rows, 32):
        other = first + lane
        address, exists = tables.header(line - row + other), other < tables.rows
        count = ptx.load_over("global", address, [Int32(-1)], exists)[0]
        rank.add(ptx.population_count(ptx.ballot(count + Int32(other < row) > length)))
    ptx.store("global", tables.header(line - row + rank.get()), [row], lane == 0, offset=4)
