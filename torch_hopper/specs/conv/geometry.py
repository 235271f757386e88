"""Images, boxes of pixels and windows of taps, as the kernels get them.

Every image has three dimensions here, and its channels last. Tuples list the innermost first.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ..base import Long, ceil_div

BOX_BITS = 6
BOX = 1 << BOX_BITS
"""The pixels of a box, and the channels of a block."""
_MAX_STEP, _MAX_SPAN = 8, 256
"""TMA's limits on a box, in each dimension."""


class Divisor(NamedTuple):
    """`n // value` is `n * multiplier >> shift`, for every n below 2^31."""

    value: int = 1
    multiplier: int = 0
    """Unsigned."""
    shift: int = 0


def divisor(value: int) -> Divisor:
    """After Granlund and Montgomery, "Division by invariant integers using multiplication"."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, ceil_div(1 << shift, value) - 2**32, shift)


class Radices(NamedTuple):
    """Of an index with four digits. The last one is unbounded."""

    first: Divisor = Divisor()
    second: Divisor = Divisor()
    third: Divisor = Divisor()


class Spatial(NamedTuple):
    w: int = 1
    h: int = 1
    d: int = 1


class Pixels(NamedTuple):
    w: int = 1
    h: int = 1
    d: int = 1
    n: int = 1


class Strides(NamedTuple):
    """In bytes."""

    w: Long = 0
    h: Long = 0
    d: Long = 0
    n: Long = 0


class Image(NamedTuple):
    """A batch of images, or of filters. Its part's `matrix` has the address."""

    channels: int = 1
    extents: Pixels = Pixels()
    strides: Strides = Strides()


class Boxes(NamedTuple):
    """How boxes cover the output's pixels. Pixel i of box b is row `BOX * b + i` of the GEMM."""

    bits: Pixels = Pixels()
    """The base-2 logarithms of a box's sides."""
    counts: Radices = Radices()
    """Along w, h and d."""


class Window(NamedTuple):
    """For an output's pixel p, tap t reads the input at `p * stride + first + t * dilation`."""

    stride: Spatial = Spatial()
    first: Spatial = Spatial(0, 0, 0)
    dilation: Spatial = Spatial()
    """Negative for an input's gradient."""
    counts: Radices = Radices()
    """Of the blocks of channels, and of the taps along w and h."""


@lru_cache(maxsize=1024)
def cover(extents: Pixels, stride: Spatial) -> tuple[Boxes, int]:
    """The boxes that waste the fewest pixels, and among those the widest; and their number."""

    def counts(bits: Sequence[int]) -> list[int]:
        return [ceil_div(extent, 1 << side) for extent, side in zip(extents, bits, strict=True)]

    longest = (1 if step > _MAX_STEP else min(_MAX_SPAN // step, BOX) for step in stride)
    spatial = product(*(reversed(range(side.bit_length())) for side in longest))
    shapes = (Pixels(w, h, d, BOX_BITS - w - h - d) for w, h, d in spatial if w + h + d <= BOX_BITS)
    best = min(shapes, key=lambda bits: math.prod(counts(bits)))
    return Boxes(best, Radices(*map(divisor, counts(best)[:3]))), math.prod(counts(best))
