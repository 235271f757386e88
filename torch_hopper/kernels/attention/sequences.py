"""Packed sequences, as the kernels see them."""

from typing import NamedTuple

from cutlass import Int32, Int64

from ..common import ptx
from ..common.control import Value, select


class Extent(NamedTuple):
    """The length of a tensor, and the boundaries that divide it where it is packed.

    The rows before the first boundary and after the last count as two more *segments*, which see
    nothing. So every row belongs to a segment, and sequence i is segment i + 1.
    """

    length: Int32
    bounds: Int64
    sequences: Int32

    @property
    def packed(self) -> Value:
        return self.bounds != 0

    @property
    def segments(self) -> Value:
        return self.sequences + 2

    def origin(self, segment: Value) -> Value:
        is_stored = (segment >= 1) & (segment <= self.sequences + 1)
        address = self.bounds + Int64(segment - 1) * 4
        stored = ptx.load("global", address, Int32, guard=is_stored)[0]
        return select(segment < self.segments, ptx.clamp(stored, 0, self.length), self.length)

    def segment(self, segment: Value) -> tuple[Value, Value]:
        """Its origin and length, which lie inside the tensor whatever the boundaries hold."""
        origin = self.origin(segment)
        return origin, ptx.maximum(self.origin(segment + 1) - origin, 0)
