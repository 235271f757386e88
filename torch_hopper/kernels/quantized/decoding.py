"""From a checkpoint's bits to fp32. An element is its value times its scale, rounded once."""

from collections.abc import Sequence

from ...specs.quantized.formats import NESTED_GROUP, Format
from ...specs.quantized.kernels import Weight
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, instruction, maximum, select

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


class Scales:
    """Reads them in two steps, so that a kernel can request them long before it needs them."""

    def __init__(self, format: Format, weight: Weight) -> None:
        self._format, self._weight = format, weight
        self._is_nested = None if format.group else weight.scale_bytes != 0

    def request(self, batch: Value, row: Value, k: Value, exists: Value) -> list[Value]:
        format, weight = self._format, self._weight
        rows = ptx.ceil_div(weight.rows, format.group_rows)
        row = ptx.advanced(Int64(ptx.unsigned_divmod(row, format.group_rows)[0]), (batch, rows))
        column = ptx.unsigned_divmod(k, format.group or weight.group)[0]
        index = ptx.advanced(Int64(column), (row, weight.groups))
        if format.has_exponents:
            return [ptx.load_element("global", weight.scale_bytes + index, 1, exists)]
        if self._is_nested is None:
            return ptx.load("global", weight.scales + 4 * index, Int32, 1, exists)
        byte = ptx.load_element("global", weight.scale_bytes + index, 1, exists & self._is_nested)
        index = select(self._is_nested, index >> (NESTED_GROUP.bit_length() - 1), index)
        return [*ptx.load("global", weight.scales + 4 * index, Int32, 1, exists), byte]

    def decode(self, words: Sequence[Value]) -> Value:
        """What `request` gave. A scale that does not exist is finite."""
        if self._format.has_exponents:
            return ptx.as_float(maximum(words[0] << 23, _SMALLEST_POWER))
        if self._is_nested is None:
            return ptx.as_float(words[0])
        weight, scale = self._weight, ptx.as_float(words[0])
        address = ptx.advanced(weight.scale_values, (words[1], 4))
        (value,) = ptx.load_over("global", address, [Float32(1)], self._is_nested)
        (offset,) = ptx.load("global", weight.scale_offset, Float32, 1, self._is_nested)
        return ptx.rounded_mul(value, scale) + offset
