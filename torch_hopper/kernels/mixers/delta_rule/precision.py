"""Products with more precision than bf16 operands give, and with bf16's range."""

from ...common import ptx, wgmma
from ...common.dsl import Value, maximum
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.register_tiles import PerRow, RegisterTile, elementwise

_ONE = 127 << 23
_HEADROOM = 14 << 23


def fp16_scales(largest: Value) -> tuple[Value, Value]:
    """The power of two that takes this magnitude to between 2^14 and 2^15, and its inverse."""
    inverse = maximum((ptx.as_bits(largest) & 0xFF << 23) - _HEADROOM, 1 << 23)
    return ptx.as_float(2 * _ONE - inverse), ptx.as_float(inverse)


class ScaledProduct:
    """Starts `left @ right * factor` in fp16, with each row of `left` scaled into its range."""

    def __init__(self, left: RegisterTile, right: SharedMatrix, factor: Value) -> None:
        largest = elementwise(ptx.fabs, left).reduce_rows(ptx.fmax)
        scale, inverse = map(PerRow, zip(*map(fp16_scales, largest), strict=True))
        self._total, self._factor = Accumulator(right.columns), inverse * factor
        self._total.start(left * scale, right, accumulate=False)

    def result(self, pending: int = 0) -> RegisterTile:
        wgmma.finish(self._total, pending=pending)
        return self._total.tile * self._factor


def rounded(tile: RegisterTile, dtype: str) -> PackedTile:
    packed = PackedTile(tile.columns, dtype)
    packed.pack(tile)
    return packed


def widened(packed: PackedTile) -> RegisterTile:
    return RegisterTile(ptx.unpack(packed.get(), packed.dtype))


def remainder(tile: RegisterTile, dtype: str) -> RegisterTile:
    """What rounding leaves."""
    return tile - widened(rounded(tile, dtype))


def has_two_parts(dtype: str) -> bool:
    return dtype == "bfloat16"


def in_parts(tile: RegisterTile, dtype: str) -> list[PackedTile]:
    """Whose sum has at least fp16's precision."""
    parts = [tile, remainder(tile, dtype)] if has_two_parts(dtype) else [tile]
    return [rounded(part, dtype) for part in parts]
