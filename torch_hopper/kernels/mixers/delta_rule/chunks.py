"""Where chunks and segments lie, in the sequences and in the workspace."""

from typing import NamedTuple

from ....specs.base import FLOATS, HALVES
from ....specs.mixers.delta_rule import (
    CHUNK,
    FLAGS,
    NORM_EPS,
    REMAINDER_BYTES,
    Factor,
    Problem,
    Segments,
    Workspace,
)
from ....specs.mixers.tensors import Rows, Sequences
from ...common import ptx, tma
from ...common.dsl import Float32, Int32, Int64, TensorMap, Value, minimum, select, when
from ...common.pipeline import PipelineState
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise
from ...common.shared import Tile
from ..sequences import Slots, Span, sequence_map
from ..staging import Target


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
        is_split = chunks > segments.longest_whole
        count = select(is_split, ptx.ceil_div(chunks, segments.chunks), 1)
        chunks = select(is_split, minimum(chunks - first, segments.chunks), chunks)
        return cls(span, index, count, first, chunks)

    def chunk(self, sequences: Sequences, step: Value, is_reversed: bool) -> Chunk:
        index = self.first_chunk + (self.chunks - 1 - step if is_reversed else step)
        return Chunk(self.span, CHUNK * index, Slots(sequences, CHUNK).first(self.span) + index)

    def boundary(
        self, problem: Problem, segments: Segments, direction: int, head: Value, at_end: bool
    ) -> tuple[Value, Value]:
        """The address of the summary at one end, and whether another segment lies there."""
        index = self.index + int(at_end)
        slot = boundary_slots(problem, segments).first(self.span) + index
        address = summary_address(problem, segments, direction, slot, head)
        return address, (index > 0) & (index < self.count)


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


class StoredState(NamedTuple):
    """A state in global memory, which is absent at address 0."""

    problem: Problem
    address: Value
    is_transposed: Value
    """As it is between two segments."""
    value_channels: Value

    def _places(self, values: PerRow, columns: int) -> tuple[RegisterTile, RegisterTile]:
        """The address of each element of a tile of S^T, and whether it exists."""
        problem, keys = self.problem, PerColumn.indices(columns)
        value_stride = select(self.is_transposed, 4 * problem.key_width, 4)
        key_stride = select(self.is_transposed, 4, 4 * problem.value_width)
        rows = elementwise(lambda value: self.address + Int64(value * value_stride), values)
        width = select(self.address != 0, problem.key_width, Int32(0))
        exists = (values < self.value_channels) & (keys < width)
        return rows + elementwise(Int64, keys * key_stride), exists

    def load(self, values: PerRow, columns: int) -> RegisterTile:
        def element(address: Value, exists: Value) -> Value:
            return ptx.load("global", address, Float32, guard=exists)[0]

        return elementwise(element, *self._places(values, columns))

    def store(self, values: PerRow, tile: RegisterTile) -> None:
        def element(value: Value, address: Value, exists: Value) -> None:
            ptx.store("global", address, [value], exists)

        elementwise(element, tile, *self._places(values, tile.columns))


def group_of(problem: Problem) -> Value:
    """How many value heads share a key head."""
    return ptx.unsigned_divmod(problem.heads, problem.key_heads)[0]


def key_head_of(problem: Problem, head: Value) -> Value:
    return ptx.unsigned_divmod(head, group_of(problem))[0]


def matrix_map(
    address: Value, count: Value, rows: Value, columns: Value, box_rows: int = CHUNK
) -> TensorMap:
    """On the host: of contiguous 16-bit matrices, which move in boxes of 64 columns."""
    strides = [2 * columns, 2 * columns * rows]
    return tma.tile_map(address, [columns, rows, count], strides, box_rows, CHUNK)


def gate_map(problem: Problem, gates: Rows) -> TensorMap:
    """On the host: of fp32 gates for each channel, each of which counts as two columns."""
    doubled = gates._replace(width=2 * gates.width)
    return sequence_map(doubled, problem.sequences, problem.heads, CHUNK, CHUNK)


def load_tiles(position: PipelineState, *tiles: tuple[Tile, Target]) -> None:
    """By one warp: fills the stage that it has waited for."""
    with when(ptx.elected()):
        position.full.arrive_expecting(sum(tile.size for tile, _ in tiles))
        for tile, (descriptor, outer, column) in tiles:
            tma.load_tile(descriptor, tile, outer, position.full, column)
    position.advance()


def factor_address(workspace: Workspace, item: Value, factor: Factor = Factor.Q_NORM) -> Value:
    return ptx.advanced(workspace.factors, (item, workspace.item_bytes)) + int(factor)


def flag_address(workspace: Workspace, item: Value, name: str) -> Value:
    return ptx.advanced(workspace.remainders, (item, REMAINDER_BYTES)) + FLAGS[name]


def clear_flags(workspace: Workspace, item: Value, guard: Value) -> None:
    ptx.store("global", flag_address(workspace, item, "q"), [Int32(0)] * len(FLAGS), guard)


def is_precise(workspace: Workspace, item: Value) -> Value:
    """By a whole warp."""
    address = factor_address(workspace, item, Factor.IS_PRECISE)
    return ptx.any_lane(ptx.load("global", address, Int32)[0] != 0)


def load_beta(problem: Problem, address: Value, exists: Value) -> Value:
    is_wide = problem.beta_dtype == FLOATS.index("float32")
    bits = Int32(ptx.load_element("global", address, 2, exists & ~is_wide))
    halves = [ptx.unpack([bits], dtype)[0] for dtype in HALVES]
    narrow = select(problem.beta_dtype == 0, *halves)
    return ptx.load_over("global", address, [narrow], exists & is_wide)[0]


def inverse_norm(problem: Problem, square: Value) -> Value:
    inverse = ptx.compute("rsqrt.approx.f32", Float32, square + NORM_EPS)
    return select(problem.normalises != 0, inverse, 1.0)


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

    def count(self, factor: Factor) -> Value:
        return ptx.uniform(ptx.load("shared", self.address + int(factor), Int32)[0])

    @property
    def is_precise(self) -> Value:
        (flag,) = ptx.load("shared", self.address + int(Factor.IS_PRECISE), Int32)
        return ptx.any_lane(flag != 0)

    def decay(self, first_channel: int = 0, channels: int = 0) -> Value:
        """Over the whole chunk."""
        if self.gates_channels:
            return PerColumn.load(self.address + (Factor.END + 4 * first_channel), channels)
        return ptx.load("shared", self.address + int(Factor.DECAY), Float32)[0]
