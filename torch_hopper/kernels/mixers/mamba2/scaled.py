"""Left operands that may lie outside the range of fp16."""

from typing import Any

from ...common import ptx
from ...common.dsl import Value, maximum
from ...common.mma import PackedTile
from ...common.register_tiles import RegisterTile, elementwise

_ONE, _EXPONENT = 127 << 23, 255 << 23
_LARGEST, _LEAST_SCALE = 12 << 23, 64 << 23
"""As exponents: a row's largest element becomes about 2 ** 12, and its scale at least 2 ** -63."""


def _scale_bits(largest: Value) -> Value:
    return maximum((ptx.as_bits(largest) & _EXPONENT) - _LARGEST, _LEAST_SCALE)


class ScaledTile(PackedTile):
    """In fp16, each row is divided by a power of two. bf16 has the range of fp32, and needs none.

    A product of it is in units of `scale`, and what that is added to must first take `inverse`.
    """

    def __init__(self, tile: RegisterTile, dtype: str) -> None:
        super().__init__(tile.columns, dtype)
        self.scale: Any = 1.0
        self.inverse: Any = 1.0
        if dtype == "float16":
            bits = elementwise(_scale_bits, elementwise(ptx.fabs, tile).reduce_rows(ptx.fmax))
            self.scale, self.inverse = (
                elementwise(ptx.as_float, x) for x in (bits, 2 * _ONE - bits)
            )
        self.pack(tile * self.inverse)
