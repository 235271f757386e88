"""Widening where a lane has 64 neighbouring codes of each of its two rows.

With few tokens, the table's lookups would be bound by shared memory. So one of a lane's rows goes
through the integer units: its 16 values are scaled and rounded once, and byte permutations pick
from those. That pays only if the lane has all of a scale's elements. The order of K within a block
is free, so spare warps give x the order that this implies.
"""

from collections.abc import Iterator

from ...specs.quantized.formats import FORMATS
from ...specs.quantized.kernels import QuantizedGemm, scale_step
from ..common import ptx
from ..common.dsl import Int32, Value, loop, select
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers
from .decoding import PairTable, Scales, read_words
from .tiles import Work

_LANE_K = 64


def reorder(x: Tile, token: Value) -> None:
    """From a warp. Of the token's 4 x 32 pairs, each lane gets one from each 32 in turn."""
    lane = ptx.lane_index()
    source = x.lane_address(token, 0, 4 * lane)
    offsets = (x.offset(0, column) for column in range(0, x.columns, _LANE_K))
    pairs = [ptx.load("shared", source, Int32, offset=offset)[0] for offset in offsets]
    ptx.sync_warp()
    ptx.store("shared", x.from_panel(lane >> 3).lane_address(token, 0, 16 * (lane & 7)), pairs)


def _permute(low: Value, high: Value, selector: Value) -> Value:
    return ptx.compute("prmt.b32", Int32, low, high, Int32(selector))


class _ScaledValues:
    """The 16 values that one scale gives, with their low and their high bytes apart."""

    def __init__(self, spec: QuantizedGemm, scale: Value) -> None:
        self._format = FORMATS[spec.format]
        words = ptx.pack([scale * value for value in self._format.values], spec.dtype)
        quads = list(zip(words[::2], words[1::2], strict=True))
        self._planes = [[_permute(*x, selector) for x in quads] for selector in (0x6420, 0x7531)]

    def pairs(self, word: Value) -> list[Value]:
        """A permutation picks among 8 bytes, by 3 bits. It can also spread the fourth to a mask."""
        even, odd = (shift // 4 for shift in self._format.shifts)
        first_pair = 0x4040 + 0x11 * even + 0x1100 * odd
        codes, found = word & 0x77777777, []
        for selector, fourth_bits in ((codes, 0xD9C8), (codes >> 16, 0xFBEA)):
            is_upper = _permute(word << 4, word, fourth_bits)
            low, high = (
                _permute(plane[0], plane[1], selector) & ~is_upper
                | _permute(plane[2], plane[3], selector) & is_upper
                for plane in self._planes
            )
            found += [_permute(low, high, first_pair), _permute(low, high, first_pair + 0x2222)]
        return found


class ByGroups:
    def __init__(self, spec: QuantizedGemm, arena: Arena) -> None:
        """From all threads, before a barrier."""
        self._spec, self._table = spec, PairTable(arena, FORMATS[spec.format])
        self._scale_step = scale_step(spec.format)

    def _rows(self) -> list[Value]:
        """Among the warp's. Every other four lanes swap theirs, which avoids bank conflicts."""
        quad = ptx.lane_index() >> 2
        return [2 * quad + (quad & 1), 2 * quad + 1 - (quad & 1)]

    def blocks(self, work: Work, warp: Value) -> Iterator[Value]:
        """A loop that gives where each starts. Scales are requested a block ahead."""
        spec, block_k, scales = self._spec, self._spec.tiling.block_k, Scales(self._spec)
        rows = [work.first_row + 16 * warp + row for row in self._rows()]
        starts = [scales.start_of(work.tokens.batch, row) for row in rows]

        def request(first_k: Value) -> list[Value]:
            first_k += _LANE_K * (ptx.lane_index() & 3)
            return [
                word
                for row, start in zip(rows, starts, strict=True)
                for k in (first_k + more for more in range(0, _LANE_K, self._scale_step))
                for word in scales.request(start, k, (row < spec.weight.rows) & (k < work.stop_k))
            ]

        first = request(work.first_k)
        requested = Registers(len(first), Int32(0))
        requested.set(first)
        for k in loop(work.first_k, work.stop_k, block_k):
            self._scales = scales.decode(requested.get())
            requested.set(request(k + block_k))
            yield k

    def operands(self, tile: Tile, warp: Value) -> Iterator[list[Value]]:
        """The registers of each step of the block, which takes a word of each row."""
        spec, per_scale, quarter = self._spec, self._scale_step // 8, 32 * (ptx.lane_index() & 3)
        upper, lower = (read_words(tile, 16 * warp + row, quarter) for row in self._rows())
        for index, (first, second) in enumerate(zip(upper, lower, strict=True)):
            scale, other_scale = self._scales[index // per_scale :: 8 // per_scale]
            if index % per_scale == 0:
                scaled = _ScaledValues(spec, other_scale)
            by_table = [self._table.pair(first, byte, scale, spec.dtype) for byte in range(4)]
            yield [x for pair in zip(by_table, scaled.pairs(second), strict=True) for x in pair]

    def put_in_order(self, sums: Registers) -> None:
        values, is_swapped = sums.get(), (ptx.lane_index() & 4) != 0
        sums.set(select(is_swapped, values[i ^ 2], value) for i, value in enumerate(values))
