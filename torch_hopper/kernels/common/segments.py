"""Tensors that boundaries on the device divide into segments: packed sequences, or groups."""

from collections.abc import Callable
from typing import NamedTuple

from . import ptx
from .dsl import Int32, Int64, Value, Var, maximum, repeat_while, select, when

# TMA must clip a segment at its own end, or a NaN in the next one would leak in. So the row
# dimension is declared FAR long, and every segment is addressed as if it ended there. One more
# dimension adds the segment's true end. Another takes FAR rows off again: at index FAR, the stride
# `WRAP - row stride`, in bytes, overflows 64 bits.
FAR = 2**30
WRAP = 2**34


class SegmentSearch:
    """One warp finds the segment that holds a tile index. The indices rise from call to call."""

    def __init__(self) -> None:
        self.segment, self.first_index = Var(Int32(0)), Var(Int32(0))

    def seek(self, tile_index: Value, segments: Value, work_of: Callable[[Value], Value]) -> None:
        """Looks at 32 segments at a time. Past the last index, `segment` is `segments` or more."""
        lane, passed = ptx.lane_index(), Var(Int32(32))
        with repeat_while(lambda: (passed.get() == 32) & (self.segment.get() < segments)):
            end = ptx.prefix_sum(work_of(self.segment.get() + lane))
            count = ptx.population_count(ptx.ballot(self.first_index.get() + end <= tile_index))
            self.first_index.add(select(count > 0, ptx.shuffle(end, count - 1), 0))
            self.segment.add(count)
            passed.set(count)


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

    def sequence(self, index: Value) -> tuple[Value, Value]:
        """The origin and length of a packed sequence, or else of the whole tensor."""
        origin, length = Var(Int32(0)), Var(self.length)
        with when(self.packed):
            for var, value in zip((origin, length), self.segment(index + 1), strict=True):
                var.set(value)
        return origin.get(), length.get()

    def segment(self, segment: Value) -> tuple[Value, Value]:
        """Its origin and length, which lie inside the tensor whatever the boundaries hold."""
        origin = self.origin(segment)
        return origin, maximum(self.origin(segment + 1) - origin, 0)
