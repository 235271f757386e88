"""Which segment of which sequence a CTA of the scan takes, and the state that it carries there."""

from typing import NamedTuple

from ....specs.mixers.mamba2 import BLOCK, RANKED_SEQUENCES, Mamba2Scan
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, Var, loop, maximum, minimum, select, when
from ...common.mma import Accumulator
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ..sequences import Slots, Span, extent_of
from .work import Strip


def _by_length(spec: Mamba2Scan, place: Value) -> Value:
    """The packed sequence at this place, if each `RANKED_SEQUENCES` are sorted, longest first."""
    sequences, lane = spec.problem.sequences, ptx.lane_index()
    first, rank = place & -RANKED_SEQUENCES, Var(Int32(0))
    count = minimum(sequences.count - first, RANKED_SEQUENCES)
    length = extent_of(sequences).segment(first + lane + 1)[1]
    for other in loop(0, count):
        theirs = ptx.shuffle(length, other)
        rank.add(select((theirs > length) | (theirs == length) & (other < lane), Int32(1), 0))
    found = ptx.ballot((lane < count) & (rank.get() == place - first))
    return first + ptx.population_count(found - 1)


class Segment(NamedTuple):
    span: Span
    index: Value
    count: Value
    """Of its sequence's segments."""
    first_boundary: Value
    """The slot that its sequence's start would have."""
    start: Value
    blocks: Value
    exists: Value

    @classmethod
    def of_slot(cls, spec: Mamba2Scan, slot: Value) -> "Segment":
        """By a whole warp. A summary's slot is the boundary at which its scan leaves the segment.

        The first segments of packed sequences come last, and the shortest of them at the very end.
        """
        sequences, rows, boundaries = spec.problem.sequences, *spec.segments[:2]
        slots = Slots(sequences, rows, are_boundaries=True)
        span, piece = slots.locate(minimum(slot, boundaries - 1))
        sequence, is_ranked = Var(span.index), slot >= boundaries
        with when(is_ranked):
            sequence.set(_by_length(spec, slot - boundaries))
        span = Span.of(sequences, sequence.get())
        span = Span._make([*map(ptx.uniform, span[:3]), span.is_packed])
        count = maximum(ptx.ceil_div(span.length, rows), 1)
        least = select(span.is_packed, 1, spec.summarises)
        index = select(is_ranked, 0, piece - (0 if spec.is_reversed else spec.summarises))
        blocks = ptx.ceil_div(minimum(span.length - index * rows, rows), BLOCK)
        exists = is_ranked | (piece >= least) & (piece < count)
        return cls(span, index, count, slots.first(span), index * rows, blocks, exists)


class State(Accumulator):
    """A strip's, in fp32. It begins as the one that enters the segment."""

    def __init__(self, spec: Mamba2Scan, segment: Segment, strip: Strip, warp: Value) -> None:
        super().__init__(spec.state_tile)
        self._spec, self._segment, self._strip, self._warp = spec, segment, strip, warp
        self.decay = Var(Float32(1))
        """Over the segment so far."""
        self._before = segment.count - 1 - segment.index if spec.is_reversed else segment.index
        with when(spec.first_state != 0):
            self.set(self._load(spec.first_state, segment.span.index))
        for step in loop(0, select(spec.summarises != 0, 0, self._before)):
            boundary = self._boundary_after(step)
            (decay,) = ptx.load("global", self._decay_address(boundary), Float32)
            self.set(self.tile * decay + self._load(spec.segments.summaries, boundary))

    def _boundary_after(self, step: Value) -> Value:
        """The slot of the one at which the scan leaves its n-th segment."""
        first, count = self._segment.first_boundary, self._segment.count
        return first + (count - 1 - step if self._spec.is_reversed else step + 1)

    def _decay_address(self, boundary: Value) -> Value:
        steps = (boundary, 4 * self._spec.problem.heads), (self._strip.head, 4)
        return ptx.advanced(self._spec.segments.decays, *steps)

    def _places(self, states: Value, entry: Value) -> tuple[PerRow, RegisterTile]:
        """The address of each row, and which elements exist."""
        problem, (head, channel) = self._spec.problem, self._strip
        pitch, rows = 4 * problem.state_width, PerRow.indices(self._warp) + channel
        first = ptx.advanced(states, (entry * problem.heads + head, pitch * problem.head_width))
        widths = where(rows < problem.head_width, problem.state_width, 0)
        addresses = elementwise(lambda row: ptx.advanced(first, (row, pitch)), rows)
        return addresses, PerColumn.indices(self._spec.state_tile) < widths

    def _load(self, states: Value, entry: Value) -> RegisterTile:
        addresses, exists = self._places(states, entry)
        return RegisterTile.load(addresses, self._spec.state_tile, exists)

    def leave(self) -> None:
        spec, segment = self._spec, self._segment
        with when((self._before == segment.count - 1) & (spec.last_state != 0)):
            self.tile.store(*self._places(spec.last_state, segment.span.index))
        if spec.states_only:
            with when(spec.summarises != 0):
                boundary = self._boundary_after(self._before)
                self.tile.store(*self._places(spec.segments.summaries, boundary))
                is_first = (self._warp == 0) & (ptx.lane_index() == 0)
                ptx.store("global", self._decay_address(boundary), [self.decay.get()], is_first)
