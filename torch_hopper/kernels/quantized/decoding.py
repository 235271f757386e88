"""From a checkpoint's bits to fp32. An element is its value times its scale, rounded once."""

from collections.abc import Sequence

from ...specs.quantized.formats import FORMATS, NESTED_GROUP, Format
from ...specs.quantized.kernels import OnWeight
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    instruction,
    loop,
    maximum,
    select,
    thread_index,
    when,
)
from ..common.shared import Arena, Tile

_ENTRY_BYTES = 128
_SMALLEST_POWER = 1 << 22
"""The bits of 2 ** -127, which is subnormal."""


class Codebook:
    """The 16 values of a 4-bit format. Each lane holds one, and a shuffle looks them up."""

    def __init__(self, format: Format) -> None:
        self._value, code = Float32(0), ptx.lane_index() & 15
        for index, value in enumerate(format.values):
            self._value = select(code == index, Float32(value), self._value)

    def __getitem__(self, bits: Value) -> Value:
        """By the low four. Both halves of the warp hold the same, so the others need no mask."""
        return ptx.shuffle(self._value, bits)


def e4m3_pair(bits: Value) -> list[Value]:
    """The low two bytes."""
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, a; }"
    return ptx.unpack(instruction(text, bits, outputs=[Int32], pure=True), "float16")


def read_words(tile: Tile, row: Value, first_byte: Value) -> list[Value]:
    """32 bytes of a row."""
    addresses = (tile.lane_address(row, column, first_byte) for column in (0, 8))
    return [word for address in addresses for word in ptx.load("shared", address, Int32, 4)]


class PairTable:
    """The two fp32 values of each byte. Each lane of half a warp has a copy in its own banks."""

    def __init__(self, arena: Arena, format: Format) -> None:
        """From all threads, before a barrier."""
        self._address, codebook = arena.take(256 * _ENTRY_BYTES, 128), Codebook(format)
        with when(ptx.warp_index() < 8):
            for first in loop(0, 256 * _ENTRY_BYTES, 256 * 16):
                offset = first + 16 * thread_index()
                pair = [codebook[offset >> (7 + shift)] for shift in format.shifts]
                ptx.store("shared", self._address + offset, 2 * pair)

    def pair(self, word: Value, byte: Value, scale: Value, dtype: str) -> Value:
        """One dot product of bytes picks that byte of the word, and makes it an address."""
        weights, base = Int32(_ENTRY_BYTES) << 8 * byte, self._address + 8 * (ptx.lane_index() & 15)
        values = ptx.load(
            "shared", ptx.compute("dp4a.u32.u32", Int32, word, weights, base), Float32, 2
        )
        return ptx.pack([value * scale for value in values], dtype)[0]


class Scales:
    """Reads them in two steps, so that a kernel can request them long before it needs them."""

    def __init__(self, spec: OnWeight, is_ragged: bool = False) -> None:
        self._is_ragged = is_ragged
        self._format, self._weight, self._is_nested = FORMATS[spec.format], spec.weight, spec.nested

    def start_of(self, batch: Value, row: Value) -> Value:
        """The index of the row's first scale."""
        weight, rows = self._weight, self._format.group_rows
        return (
            batch * ptx.ceil_div(weight.rows, rows) + ptx.unsigned_divmod(row, rows)[0]
        ) * weight.groups

    def request(self, start: Value, k: Value, exists: Value) -> list[Value]:
        weight, words = self._weight, []
        if self._format.group or self._is_ragged:
            index = start + ptx.unsigned_divmod(k, self._format.group or weight.group)[0]
        else:
            index = start + (k >> weight.group_bits)
        if self._format.has_exponents or self._is_nested:
            words.append(ptx.load_element("global", weight.scale_bytes + Int64(index), 1, exists))
        if not self._format.has_exponents:
            index = ptx.unsigned_divmod(index, NESTED_GROUP)[0] if self._is_nested else index
            words += ptx.load("global", ptx.advanced(weight.scales, (index, 4)), Int32, 1, exists)
        return words

    def decode(self, words: Sequence[Value]) -> list[Value]:
        """The words of one request after another. A scale that does not exist is finite."""
        if self._format.has_exponents:
            return [ptx.as_float(maximum(word << 23, _SMALLEST_POWER)) for word in words]
        if not self._is_nested:
            return list(map(ptx.as_float, words))
        addresses = [ptx.advanced(self._weight.scale_values, (byte, 4)) for byte in words[::2]]
        offset, *values = (
            ptx.load("global", address, Float32)[0]
            for address in (self._weight.scale_offset, *addresses)
        )
        pairs = zip(values, map(ptx.as_float, words[1::2]), strict=True)
        return [ptx.rounded_mul(value, scale) + offset for value, scale in pairs]
