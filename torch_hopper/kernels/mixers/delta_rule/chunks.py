"""Where chunks and segments lie, in the sequences and in the workspace."""

from typing import NamedTuple

from ....specs.base import FLOATS, HALVES
from ....specs.mixers.delta_rule import CHUNK, NORM_EPS, SPLIT_FROM, Factor, Problem, Segments
from ....specs.mixers.tensors import Rows, Sequences
from ...common import ptx, tma
from ...common.dsl import (
    Float32,
    Int32,
    TensorMap,
    Value,
    minimum,
    select,
)
from ...common.register_tiles import PerColumn, PerRow
from ..sequences import Slots, Span


class Chunk(NamedTuple):
    span: Span
    position: Value
    """Of its first token."""
    slot: Value

    @classmethod
    def in_slot(cls, sequences: Sequences, slot: Value) -> "Chunk":
        span, index = Slots(sequences, CHUNK).locate(slot)
        return cls(span, CHUNK * index, slot)

    @property
    def exists(self) -> Value:
        return (self.position >= 0) & (self.position < self.span.length)

    @property
    def tokens(self) -> Value:
        """Up to the sequence's end."""
        return self.span.length - self.position

    def address(self, tensor: Rows, token: Value, head: Value) -> Value:
        return self.span.address(tensor, self.position + token, head)

    def coordinates(self, head: Value) -> list[Value]:
        return self.span.coordinates(self.position, head)


class Segment(NamedTuple):
    """The chunks that one CTA scans. A sequence that is not split is one segment."""

    span: Span
    index: Value
    count: Value
    """In its sequence."""
    first_chunk: Value
    chunks: Value

    @classmethod
    def of(cls, span: Span, index: Value, segments: Segments) -> "Segment":
        chunks, first = ptx.ceil_div(span.length, CHUNK), index * segments.chunks
        is_split = chunks > SPLIT_FROM * segments.chunks
        count = select(is_split, ptx.ceil_div(chunks, segments.chunks), 1)
        chunks = select(is_split, minimum(chunks - first, segments.chunks), chunks)
        return cls(span, index, count, first, chunks)


def boundary_slots(problem: Problem, segments: Segments) -> Slots:
    return Slots(problem.sequences, CHUNK * segments.chunks, are_boundaries=True)


def summary_address(
    problem: Problem, segments: Segments, direction: Value, boundary: Value, head: Value
) -> Value:
    index = (direction * segments.boundaries + boundary) * problem.heads + head
    size = 4 * (problem.value_width + problem.key_width) * problem.key_width
    return ptx.advanced(segments.summaries, (index, size))


def state_address(problem: Problem, states: Value, sequence: Value, head: Value) -> Value:
    """0 if there are no `states`."""
    size = 4 * problem.key_width * problem.value_width
    address = ptx.advanced(states, (sequence * problem.heads + head, size))
    return select(states != 0, address, states)


def key_head_of(problem: Problem, head: Value) -> Value:
    group = ptx.unsigned_divmod(problem.heads, problem.key_heads)[0]
    return ptx.unsigned_divmod(head, group)[0]


def matrix_map(address: Value, count: Value, rows: Value, columns: Value) -> TensorMap:
    """On the host: of contiguous 16-bit matrices, which move in boxes of 64 x 64."""
    strides = [2 * columns, 2 * columns * rows]
    return tma.tile_map(address, [columns, rows, count], strides, CHUNK, CHUNK)


def load_beta(problem: Problem, address: Value, exists: Value) -> Value:
    is_wide = problem.beta_dtype == FLOATS.index("float32")
    bits = Int32(ptx.load_element("global", address, 2, exists & ~is_wide))
    halves = [ptx.unpack([bits], dtype)[0] for dtype in HALVES]
    narrow = select(problem.beta_dtype == 0, *halves)
    return ptx.load_over("global", address, [narrow], exists & is_wide)[0]


def inverse_norm(problem: Problem, square: Value) -> Value:
    inverse = ptx.compute("rsqrt.approx.f32", Float32, square + NORM_EPS)
    return select(problem.normalises != 0, inverse, 1.0)


class Scalars(NamedTuple):
    of_corrections: Value
    of_scores: Value
    decay: Value
    repeats: Value


class Factors(NamedTuple):
    """An item's, in shared memory."""

    address: Value
    gates_channels: bool

    def columns(self, factor: Factor) -> PerColumn:
        if factor is Factor.END and self.gates_channels:
            factor = Factor.K_SCALE
        return PerColumn.load(self.address + int(factor), CHUNK)

    def rows(self, factor: Factor, warp: Value) -> PerRow:
        return PerRow.load(self.address + int(factor), warp)

    def scalars(self) -> Scalars:
        return Scalars(*ptx.load("shared", self.address + int(Factor.SCALARS), Float32, 4))

    def decay(self, first_channel: int, channels: int) -> Value:
        """Over the whole chunk."""
        if self.gates_channels:
            return PerColumn.load(self.address + (Factor.END + 4 * first_channel), channels)
        return self.scalars().decay
