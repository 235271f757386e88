"""A band of which a padding mask hides some keys: a bool bias that all queries share.

The scheduler's warp reads the mask for each tile. It drops the hidden blocks at both ends, and
notes in `Work.padding` which of the rest have a hidden key. Only those count as edges, so all other
blocks run the main loop of a kernel without a mask.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from ....specs.attention import parts
from ....specs.attention.kernels import Tiling
from ....specs.attention.parts import MAX_LENGTH
from ...common import ptx
from ...common.dsl import (
    Float32,
    Int32,
    Value,
    Var,
    instruction,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from ...common.wgmma import Registers
from ..work import Block, Padding, Work
from .band import Band
from .mask import Mask, hide_by_bits

_VECTOR, _CACHE_LINE = 16, 128
"""In bytes, and so in keys."""


class PaddedBand(Mask):
    def __init__(self, band: Band, part: parts.Bias, transposed: bool) -> None:
        self._band, self._part, self._transposed = band, part, transposed
        self.after = band.after

    def aligned(self, work: Work) -> Work:
        return self._band.aligned(work)

    def block_range(self, work: Work, tile_rows: int, block: int) -> tuple[Value, Value]:
        return self._band.block_range(work, tile_rows, block)

    def narrowed(
        self, work: Work, first: Value, blocks: Value, tiling: Tiling
    ) -> tuple[Work, Value, Value]:
        part = self._part
        results = Var(Int32(Padding.ANYWHERE)), Var(first), Var(blocks)
        with when((part.key_stride == 1) & (part.head_stride == 0) & (blocks > 0)):
            row = ptx.advanced(part.address, (work.batch, part.batch_stride))
            narrow = _narrow_queries if self._transposed else _narrow_keys
            for var, value in zip(results, narrow(row, work, first, blocks, tiling), strict=True):
                var.set(value)
        padding, first, blocks = (var.get() for var in results)
        return work._replace(padding=padding), first, blocks

    def unmasked_starts(self, work: Work, warp: Value, block: int) -> tuple[Value, ...]:
        first, last = self._band.unmasked_starts(work, warp, block)
        if not self._transposed:
            ends = work.first_column, work.first_column + (work.blocks - 1) * work.column_step
            in_first, in_last = (work.padding & x != 0 for x in (Padding.IN_FIRST, Padding.IN_LAST))
            first = maximum(first, minimum(*ends) + select(in_first, Int32(block), 0))
            last = minimum(last, maximum(*ends) - select(in_last, Int32(block), 0))
        return first, select(work.padding == Padding.ANYWHERE, -1, last)

    def hide(self, values: Sequence[Value], block: Block, hidden: float) -> list[Value]:
        assert block.width <= 128, "a thread's columns must fit one word"
        rows = zip(self._band.visible_bits(block), self._hidden_bits(block), strict=True)
        return hide_by_bits(values, [[band & ~padded] for (band,), padded in rows], hidden)

    def _hidden_bits(self, block: Block) -> list[Value]:
        """A word for each of the thread's rows, with a bit for each of its columns."""
        part, work, lane = self._part, block.work, ptx.lane_index()
        has_hidden = Int32(work.padding) != Padding.NOWHERE

        def is_hidden(key: Value, stop: Value) -> Value:
            steps = (work.batch, part.batch_stride), (block.query_head, part.head_stride)
            address = ptx.advanced(part.address, *steps, (key, part.key_stride))
            return (key < stop) & (ptx.load_element("global", address, 1, key < stop) == 0)

        if self._transposed:
            rows = Registers(2, Int32(0))
            with when(has_hidden):
                rows.set([-Int32(is_hidden(key, work.rows)) for key in block.thread_rows])
            return rows.get()
        # Eight threads have the same columns, and each loads four.
        group, stop = lane >> 2, select(has_hidden, work.columns, 0)
        first = block.thread_column + 16 * group
        flags = [Int32(is_hidden(first + x, stop)) << i for i, x in enumerate((0, 1, 8, 9))]
        bits = ptx.lanes_reduce(
            operator.or_, reduce(operator.or_, flags) << 4 * group, 32, stride=4
        )
        return [bits, bits]


def _narrow_queries(
    row: Value, work: Work, first: Value, blocks: Value, tiling: Tiling
) -> tuple[Value, Value, Value]:
    """The `padding`, first column and blocks of a tile of keys. A hidden one visits no query."""
    keys = [work.row + ptx.lane_index() + offset for offset in range(0, tiling.rows, 32)]
    addresses = [ptx.advanced(row, (minimum(key, work.rows - 1), 1)) for key in keys]
    flags = [ptx.load_element("global", address, 1) != 0 for address in addresses]
    hides_any = ptx.any_lane(~reduce(operator.and_, flags))
    shows_any = ptx.any_lane(reduce(operator.or_, flags))
    padding = select(hides_any, Int32(Padding.ANYWHERE), Padding.NOWHERE)
    return padding, first, select(shows_any, blocks, 0)


def _narrow_keys(
    row: Value, work: Work, first: Value, blocks: Value, tiling: Tiling
) -> tuple[Value, Value, Value]:
    """The same for a tile of queries."""
    block, stop = tiling.block, minimum(first + blocks * tiling.block, work.columns)
    low, high, count = _visible_keys(row, first, stop)
    # By whole blocks, as the last one must not reach into the next split's keys.
    start = first + ptx.unsigned_divmod(low - first, block)[0] * block
    blocks = select(count > 0, ptx.ceil_div(high - start, block), 0)
    ends = select(low > start, Int32(Padding.IN_FIRST), 0)
    ends |= select(high < minimum(start + blocks * block, stop), Int32(Padding.IN_LAST), 0)
    padding = select(count == high - low, ends | Padding.SOMEWHERE, Padding.ANYWHERE)
    return select(count == stop - first, Padding.NOWHERE, padding), start, blocks


def _visible_keys(row: Value, start: Value, stop: Value) -> tuple[Value, Value, Value]:
    """Among the keys of a range: the first visible one, the one after the last, and their number.

    A warp reads them in vectors, and the bytes before the first and after the last one singly.
    """
    lane = ptx.lane_index()
    for key in loop(start + _CACHE_LINE * lane, stop, 32 * _CACHE_LINE):
        # So that only the first load waits for memory.
        instruction("prefetch.global.L1 [$0];", ptx.advanced(row, (key, 1)))
    head_stop = minimum(start + (-Int32(ptx.advanced(row, (start, 1))) & (_VECTOR - 1)), stop)
    tail_start = stop - ((stop - head_stop) & (_VECTOR - 1))
    low, high, count = Var(Int32(MAX_LENGTH)), Var(Int32(0)), Var(Int32(0))

    def note(first_key: Value, bits: Value) -> None:
        with when(bits != 0):
            low.set(minimum(low.get(), first_key + _highest_bit(bits & -bits)))
            high.set(maximum(high.get(), first_key + _highest_bit(bits) + 1))
            count.add(ptx.population_count(bits))

    key = select(lane < _VECTOR, start + lane, tail_start + lane - _VECTOR)
    exists = key < select(lane < _VECTOR, head_stop, stop)
    note(key, Int32(ptx.load_element("global", ptx.advanced(row, (key, 1)), 1, exists) != 0))
    for key in loop(head_stop + _VECTOR * lane, tail_start, 32 * _VECTOR):
        words = ptx.load("global", ptx.advanced(row, (key, 1)), Int32, 4)
        note(key, _bits_of_bytes(*words[:2]) | _bits_of_bytes(*words[2:]) << 8)
    ptx.sync_warp()
    reductions = (minimum, low), (maximum, high), (operator.add, count)
    low, high, count = (ptx.lanes_reduce(combine, var.get(), 32) for combine, var in reductions)
    return low, high, count


def _highest_bit(bits: Value) -> Value:
    """Of a number from 1 to 2**24: its exponent as a float."""
    return (ptx.as_bits(Float32(bits)) >> 23) - 127


def _bits_of_bytes(low: Value, high: Value) -> Value:
    """Bit i says whether byte i of the two words is other than 0."""

    def flags(word: Value) -> Value:
        carried = ptx.compute("add.u32", Int32, word & 0x7F7F7F7F, 0x7F7F7F7F)
        return (carried | word) >> 7 & 0x01010101

    bits = flags(low) | flags(high) << 4
    bits |= bits >> 7
    return (bits | bits >> 14) & 0xFF
