"""How a warp turns its 16 rows of a quantised weight into the left operand of an MMA.

The rows of an MMA may be any, so a lane has two neighbours. Of each 8 elements along K, it has the
pair that its place among four lanes names. In 4 bits, that is one byte of every word.
"""

from ...specs.quantized.formats import FORMATS, Format
from ...specs.quantized.kernels import QuantizedGemm, scale_step
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, loop, thread_index, when
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers
from .decoding import Codebook, Scales, e4m3_pair
from .tiles import Work

_ENTRY_BYTES = 128
_RUN = 8
"""The scales of each row that a warp loads at once."""
_RUN_PITCH = 80
"""From one scale of all 16 rows to the next. It spreads the stores over the banks."""


class PairTable:
    """The two fp32 values of each byte. Each lane of half a warp has a copy in its own banks."""

    def __init__(self, arena: Arena, format: Format) -> None:
        """From all threads, before a barrier."""
        address, codebook = arena.take(256 * _ENTRY_BYTES, 128), Codebook(format)
        with when(ptx.warp_index() < 8):
            for first in loop(0, 256 * _ENTRY_BYTES, 256 * 16):
                offset = first + 16 * thread_index()
                pair = [codebook[offset >> (7 + shift)] for shift in format.shifts]
                ptx.store("shared", address + offset, 2 * pair)
        self._address = address

    def lookup(self, word: Value) -> list[Value]:
        """Of this lane's byte. A dot product of bytes picks it, and makes it an address."""
        lane = ptx.lane_index()
        weights, base = Int32(_ENTRY_BYTES) << 8 * (lane & 3), self._address + 8 * (lane & 15)
        address = ptx.compute("dp4a.u32.u32", Int32, word, weights, base)
        return ptx.load("shared", address, Float32, 2)


class ScaleRuns:
    """A warp requests its scales a run ahead, and hands them to its lanes in shared memory.

    TMA could not fetch them: their rows are seldom aligned, and some must be decoded.
    """

    BYTES = _RUN * _RUN_PITCH

    def __init__(self, spec: QuantizedGemm, work: Work, first_row: Value, address: Value) -> None:
        self._spec, self._work, self._address, self._first_row = spec, work, address, first_row
        self._scales = Scales(FORMATS[spec.format], spec.weight)
        self.step = scale_step(spec.format)
        self.length = _RUN * self.step
        first = self._request(work.first_k)
        self._requested = [Registers(len(words), Int32(0)) for words in first]
        self._keep(first)

    def _request(self, first_k: Value) -> list[list[Value]]:
        lane, work = ptx.lane_index(), self._work
        k, rows = first_k + (lane & 7) * self.step, self._spec.weight.rows
        return [
            self._scales.request(work.tokens.batch, row, k, (row < rows) & (k < work.stop_k))
            for row in (self._first_row + (lane >> 3) + more for more in range(0, 16, 4))
        ]

    def _keep(self, requests: list[list[Value]]) -> None:
        for registers, words in zip(self._requested, requests, strict=True):
            registers.set(words)

    def begin(self, first_k: Value) -> None:
        lane = ptx.lane_index()
        scales = [self._scales.decode(registers.get()) for registers in self._requested]
        address = self._address + (lane & 7) * _RUN_PITCH + 4 * (lane >> 3)
        ptx.sync_warp()
        for index, scale in enumerate(scales):
            ptx.store("shared", address, [scale], offset=16 * index)
        ptx.sync_warp()
        self._keep(self._request(first_k + self.length))

    def of_block(self, within_run: Value, k: int) -> list[Value]:
        """Of this lane's two rows, at `k` of the block that starts `within_run`."""
        index = ptx.unsigned_divmod(within_run, self.step)[0]
        address = self._address + index * _RUN_PITCH + 8 * (ptx.lane_index() >> 2)
        return ptx.load("shared", address, Float32, 2, offset=k // self.step * _RUN_PITCH)


class Widening:
    def __init__(self, spec: QuantizedGemm, arena: Arena) -> None:
        """From all threads, before a barrier."""
        self._format, self._dtype = FORMATS[spec.format], spec.dtype
        self._table = PairTable(arena, self._format) if self._format.values else None

    def operand(self, tile: Tile, warp: Value, k: int, scales: list[Value]) -> list[Value]:
        """The registers of the 32 elements from `k` on."""
        rows, per_byte = [], self._format.per_byte
        for index, scale in enumerate(scales):
            row = 16 * warp + 2 * (ptx.lane_index() >> 2) + index
            starts = range(k // per_byte, (k + 32) // per_byte, 16)
            addresses = (tile.lane_address(row, start // 2) for start in starts)
            words = [word for at in addresses for word in ptx.load("shared", at, Int32, 4)]
            values = [value * scale for pair in self._pairs(words) for value in pair]
            rows.append(ptx.pack(values, self._dtype))
        return [word for pair in zip(*rows, strict=True) for word in pair]

    def _pairs(self, words: list[Value]) -> list[list[Value]]:
        if self._table:
            return list(map(self._table.lookup, words))
        selector = 0x10 + 0x22 * (ptx.lane_index() & 3)
        halves = zip(words[::2], words[1::2], strict=True)
        return [e4m3_pair(ptx.compute("prmt.b32", Int32, *both, selector)) for both in halves]
