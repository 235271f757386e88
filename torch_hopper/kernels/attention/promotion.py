"""Keeps the output's accumulator small while 8-bit MMAs add to it.

The tensor cores cut each term at 14 bits below the accumulator, so a long sum of one sign would
fall far short. Every few blocks, the upper 16 bits of each value therefore move to shared memory,
or to registers where that is full. The accumulator keeps the exact remainder.
"""

import operator

from ...specs.attention.kernels import Tiling
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, when
from ..common.shared import Arena
from ..common.wgmma import Registers, row_of

_KEYS = 512
"""A sum of so many loses about 1%."""


class Promotion:
    def __init__(self, arena: Arena, output: Registers, tiling: Tiling, warp: Value) -> None:
        self._output, self._period = output, _KEYS // tiling.block
        self._pitch, words = 16 * 128 * tiling.warpgroups, len(output) // 2
        self._quads = min(words // 4, (arena.free - 16) // self._pitch)
        self._address = arena.take(self._quads * self._pitch) + 16 * (32 * warp + ptx.lane_index())
        self._held = [Registers(4, Int32(0)) for _ in range(self._quads, words // 4)]
        self._factors = Registers(2, Float32(1))
        """By which the rows have been rescaled since the last move."""
        self._due, self._has_moved = Var(Int32(self._period)), Var(Int32(0))
        for quad in range(self._quads):
            self._write(quad, [0] * 4)

    def rescale(self, factors: list[Value]) -> None:
        self._factors.set(list(map(operator.mul, self._factors.get(), factors)))

    def end_block(self) -> None:
        self._due.add(-1)
        with when(self._due.get() == 0):
            self._move(keeps_upper=True)
            self._due.set(self._period)
            self._has_moved.set(1)

    def end_tile(self) -> None:
        """Brings everything back into the accumulator."""
        with when(self._has_moved.get() != 0):
            self._move(keeps_upper=False)
        self._due.set(self._period)
        self._has_moved.set(0)

    def _move(self, keeps_upper: bool) -> None:
        values, factors = self._output.get(), self._factors.get()
        for quad, first in enumerate(range(0, len(values), 8)):
            pairs = enumerate(zip(_upper_parts(self._read(quad)), values[first:], strict=False))
            totals = [ptx.fma(upper, factors[row_of(i)], value) for i, (upper, value) in pairs]
            words = ptx.pack(totals, "bfloat16") if keeps_upper else [0] * 4
            self._write(quad, words)
            rests = map(operator.sub, totals, _upper_parts(words)) if keeps_upper else totals
            values[first : first + 8] = rests
        self._output.set(values)
        self._factors.fill(1.0)

    def _read(self, quad: int) -> list[Value]:
        if quad >= self._quads:
            return self._held[quad - self._quads].get()
        return ptx.load("shared", self._address, Int32, 4, offset=quad * self._pitch)

    def _write(self, quad: int, words: list[Value]) -> None:
        if quad >= self._quads:
            return self._held[quad - self._quads].set(words)
        return ptx.store("shared", self._address, words, offset=quad * self._pitch)


def _upper_parts(words: list[Value]) -> list[Value]:
    return ptx.unpack(words, "bfloat16")
