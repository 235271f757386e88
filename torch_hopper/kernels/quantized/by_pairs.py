"""Widening in the MMA's own order of K.

Of each 8 elements along K, a lane has the pair that its place among four lanes names. In 4 bits,
that is one byte of every word. The rows of an MMA may be any, so a lane has two neighbours.
"""

from collections.abc import Iterator

from ...specs.quantized.formats import FORMATS
from ...specs.quantized.kernels import STEP_K, QuantizedGemm, scale_step
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, loop, minimum
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers
from .decoding import PairTable, Scales, e4m3_pair, read_words
from .tiles import Work

_RUN = 8
"""The scales of each row that a warp loads at once."""
_PITCH = 80
"""From one scale of all 16 rows to the next. It spreads the stores over the banks."""


class ByPairs:
    """A warp requests its scales a run ahead, and hands them to its lanes in shared memory.

    TMA could not fetch them: their rows are seldom aligned, and some must be decoded.
    """

    def __init__(self, spec: QuantizedGemm, arena: Arena) -> None:
        """From all threads, before a barrier."""
        self._spec, self._format = spec, FORMATS[spec.format]
        self._table = PairTable(arena, self._format) if self._format.values else None
        self._runs = arena.take(4 * spec.tiling.warpgroups * _RUN * _PITCH)
        self._scale_step = scale_step(spec.format)

    def blocks(self, work: Work, warp: Value) -> Iterator[Value]:
        """A loop that gives where each starts."""
        spec, lane, scales, step = (
            self._spec,
            ptx.lane_index(),
            Scales(self._spec),
            self._scale_step,
        )
        rows = [work.first_row + 16 * warp + (lane >> 3) + more for more in range(0, 16, 4)]
        memory, length = self._runs + warp * (_RUN * _PITCH), _RUN * step

        def request(first_k: Value) -> list[Value]:
            k = first_k + (lane & 7) * step
            starts = [scales.start_of(work.tokens.batch, row) for row in rows]
            return [
                word
                for row, start in zip(rows, starts, strict=True)
                for word in scales.request(start, k, (row < spec.weight.rows) & (k < work.stop_k))
            ]

        first = request(work.first_k)
        requested = Registers(len(first), Int32(0))
        requested.set(first)
        for run in loop(work.first_k, work.stop_k, length):
            address = memory + (lane & 7) * _PITCH + 4 * (lane >> 3)
            ptx.sync_warp()
            for index, scale in enumerate(scales.decode(requested.get())):
                ptx.store("shared", address, [scale], offset=16 * index)
            ptx.sync_warp()
            requested.set(request(run + length))
            for block in loop(0, minimum(length, work.stop_k - run), spec.tiling.block_k):
                self._scales = (
                    memory + ptx.unsigned_divmod(block, step)[0] * _PITCH + 8 * (lane >> 2)
                )
                yield run + block

    def operands(self, tile: Tile, warp: Value) -> Iterator[list[Value]]:
        """The registers of each step of the block."""
        first_row, per_byte = 16 * warp + 2 * (ptx.lane_index() >> 2), self._format.per_byte
        for k in range(0, self._spec.tiling.block_k, STEP_K):
            if k % self._scale_step == 0:
                offset = k // self._scale_step * _PITCH
                scales = ptx.load("shared", self._scales, Float32, 2, offset=offset)
            # A load waits long behind the MMAs' own, so 32 bytes are requested together.
            if (within := k // per_byte % 32) == 0:
                loaded = [read_words(tile, first_row + row, k // per_byte) for row in (0, 1)]
            step = slice(within // 4, (within + STEP_K // per_byte) // 4)
            rows = [self._pairs(x[step], scale) for x, scale in zip(loaded, scales, strict=True)]
            yield [word for pair in zip(*rows, strict=True) for word in pair]

    def _pairs(self, words: list[Value], scale: Value) -> list[Value]:
        place, dtype = ptx.lane_index() & 3, self._spec.dtype
        if self._table:
            return [self._table.pair(word, place, scale, dtype) for word in words]
        halves = zip(words[::2], words[1::2], strict=True)
        pairs = (ptx.compute("prmt.b32", Int32, *both, 0x10 + 0x22 * place) for both in halves)
        return ptx.pack([value * scale for pair in pairs for value in e4m3_pair(pair)], dtype)

    def put_in_order(self, sums: Registers) -> None:
        """A lane's first row is the even one already."""
