"""Carries the state of one head along one segment of a sequence, or its gradient back.

A producer warp streams the chunks through a pipeline. Each consumer warpgroup holds 64 value
channels of the state, which no other channel affects, and runs `steps.py` on them.

    task        forwards                   backwards
    outputs     O
    states      each chunk's S and E       each chunk's dS' and dU; dV
    summaries   what a segment adds to the state, and the matrix by which it multiplies it

That matrix is what becomes of further value channels, which start as the identity and get no
values. Gradients and states take CTAs of their own in one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, DeltaScan, Factor, factor_bytes
from ...common import ptx, tma
from ...common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    cta_index,
    either,
    loop,
    minimum,
    select,
    when,
)
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.roles import run_roles, specialised_launch
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import Slots, sequence_map
from ..staging import Target, columns_of
from . import chunks, steps
from .chunks import Chunk, Factors, Segment, matrix_map
from .precision import has_two_parts, remainder

_MOST_STAGES = 4


class Job(NamedTuple):
    segment: Segment
    head: Value
    first_value: Value
    first_slot: Value
    """Of the segment's chunks."""
    is_reversed: bool

    def chunk(self, step: Value) -> Chunk:
        index = self.segment.chunks - 1 - step if self.is_reversed else step
        position = CHUNK * (self.segment.first_chunk + index)
        return Chunk(self.segment.span, position, self.first_slot + index)


class Scan(Kernel[DeltaScan]):
    def tensor_maps(self) -> Maps:
        spec, problem, workspace = self.spec, self.spec.problem, self.spec.workspace
        items = workspace.slots * problem.heads
        keys, values = problem.key_width, problem.value_width
        rows = {"v": spec.inputs.v}
        maps = {"pairs": matrix_map(workspace.pairs, 2 * items, CHUNK, CHUNK)}
        if spec.gates_channels:
            maps["decayed"] = matrix_map(workspace.decayed, 4 * items, CHUNK, keys)
        else:
            rows |= {"q": spec.inputs.q, "k": spec.inputs.k}
        if spec.task != "summaries":
            rows["out"] = spec.out
        if spec.task != "outputs":
            rows["grad_out"] = spec.grad_out
        if spec.task == "states":
            for name in ("states", "grad_states"):
                maps[name] = matrix_map(getattr(workspace, name), items, values, keys)
            for name in ("errors", "grad_updates"):
                maps[name] = matrix_map(getattr(workspace, name), 2 * items, CHUNK, values)
        for name, tensor in rows.items():
            heads = problem.key_heads if name in ("q", "k") else problem.heads
            maps[name] = sequence_map(tensor, problem.sequences, heads, CHUNK, CHUNK)
        return maps

    @property
    def _value_channels(self) -> Value:
        problem = self.spec.problem
        return problem.value_width + (problem.key_width if self.spec.task == "summaries" else 0)

    @property
    def _grid(self) -> tuple[Value, Value, Value]:
        """The CTAs of a head, the heads, and the slots of one direction."""
        spec, segments = self.spec, self.spec.segments
        slots = segments.boundaries if spec.task == "summaries" else segments.slots
        return ptx.ceil_div(self._value_channels, 64 * spec.warpgroups), spec.problem.heads, slots

    def launch(self) -> Launch:
        parts, heads, slots = self._grid
        ctas = parts * heads * slots * self.spec.segments.directions
        return specialised_launch(ctas, self.spec.warpgroups)

    def run(self, maps: Maps) -> None:
        self.maps, arena, warpgroups = maps, Arena(), self.spec.warpgroups
        self._job_index, part = ptx.unsigned_divmod(cta_index(), self._grid[0])
        self._first_value = part * (64 * warpgroups)
        channels = self._value_channels - self._first_value
        self._busy_warps = 4 * minimum(ptx.ceil_div(channels, 64), warpgroups)
        self._allocate(arena)
        initialise_pipelines(arena)

        def consume(warp: Value) -> None:
            with when(warp < self._busy_warps):
                self._on_job(partial(self._consume, warp))

        run_roles([partial(self._on_job, self._produce)], consume, warpgroups, busy_producers=True)

    def _allocate(self, arena: Arena) -> None:
        spec, values = self.spec, 64 * self.spec.warpgroups
        self._factor_bytes = factor_bytes(spec.key_tile, spec.gates_channels) - Factor.SCALARS
        self._has_remainder = spec.gates_channels and has_two_parts(spec.dtype)
        # A warpgroup stages a state, and behind it up to two tiles of tokens. Where the stages
        # are the largest, those tiles take the state's place.
        state_bytes = 2 * 64 * spec.key_tile if spec.task == "states" else 0
        token_bytes = 2 * CHUNK * 64 * {"outputs": 1, "states": 2, "summaries": 0}[spec.task]
        self._token_offset = 0 if self._has_remainder else state_bytes
        self._staging_bytes = max(state_bytes, self._token_offset + token_bytes)
        self._staging = arena.take(spec.warpgroups * self._staging_bytes, 1024)
        operands = 2 + spec.gates_channels + self._has_remainder
        widths = [spec.key_tile] * operands + [CHUNK, CHUNK, values]
        stage_bytes = 2 * CHUNK * sum(widths) + self._factor_bytes + 16
        stages = min(arena.free // stage_bytes, _MOST_STAGES)
        self._tiles = [arena.tiles(CHUNK, width, stages) for width in widths]
        self._factors = arena.take(stages * self._factor_bytes)
        self._pipeline = Pipeline(arena, stages).add_producers().add_consumers(self._busy_warps)

    def _stage(self, index: Value) -> steps.Stage:
        spec = self.spec
        *operands, corrections, scores, values = (tiles.stage(index) for tiles in self._tiles)
        factors = self._factors + index * self._factor_bytes - int(Factor.SCALARS)
        return steps.Stage(
            queries=SharedMatrix(operands[0], spec.dtype),
            keys=SharedMatrix(operands[1], spec.dtype),
            end_keys=SharedMatrix(operands[1 + spec.gates_channels], spec.dtype),
            end_remainder=SharedMatrix(operands[3], spec.dtype) if self._has_remainder else None,
            corrections=SharedMatrix(corrections, "float16"),
            scores=SharedMatrix(scores, "float16"),
            values=SharedMatrix(values, spec.dtype),
            factors=Factors(factors, spec.gates_channels),
        )

    def _on_job(self, work: Callable[[Job], None]) -> None:
        """A summary's slot is the boundary at which its scan leaves the segment."""
        spec, problem, segments = self.spec, self.spec.problem, self.spec.segments
        (_, heads, slots), summarises = self._grid, spec.task == "summaries"
        rest, head = ptx.unsigned_divmod(self._job_index, heads)
        direction, slot = ptx.unsigned_divmod(rest, slots)
        span, index = Slots(problem.sequences, CHUNK * segments.chunks, summarises).locate(slot)

        def run(is_reversed: bool) -> None:
            segment = Segment.of(span, index - int(summarises and not is_reversed), segments)
            first_slot = Slots(problem.sequences, CHUNK).first(span) + segment.first_chunk
            with when((index >= int(summarises)) & (index < segment.count)):
                work(Job(segment, head, self._first_value, first_slot, is_reversed))

        if spec.task == "outputs":
            run(False)
        else:
            either(direction == 0, partial(run, False), partial(run, True))

    def _produce(self, job: Job) -> None:
        spec, problem, maps = self.spec, self.spec.problem, self.maps
        position, key_head = PipelineState(self._pipeline), chunks.key_head_of(problem, job.head)
        for step in loop(0, job.segment.chunks):
            chunk, stage = job.chunk(step), self._stage(position.wait_empty())
            item = chunk.slot * problem.heads + job.head
            values = maps["grad_out" if job.is_reversed else "v"]
            sources = {
                "values": Target(values, chunk.coordinates(job.head), job.first_value),
                "corrections": Target(maps["pairs"], [0, 2 * item]),
                "scores": Target(maps["pairs"], [0, 2 * item + 1]),
            }
            if spec.gates_channels:
                names = ["queries", "keys", "end_keys"]
                names += ["end_remainder"] * self._has_remainder
                for index, name in enumerate(names):
                    sources[name] = Target(maps["decayed"], [0, 4 * item + index])
            else:
                sources["queries"] = Target(maps["q"], chunk.coordinates(key_head))
                sources["keys"] = Target(maps["k"], chunk.coordinates(key_head))
            if not (job.is_reversed or spec.task == "outputs"):
                del sources["queries"], sources["scores"]
            tiles = [getattr(stage, name).tile for name in sources]
            skipped, size, full = int(Factor.SCALARS), self._factor_bytes, position.full
            factors = ptx.advanced(spec.workspace.factors, (item, skipped + size)) + skipped
            with when(ptx.elected()):
                full.arrive_expecting(size + sum(tile.size for tile in tiles))
                tma.load_bytes(stage.factors.address + skipped, factors, size, full)
                for tile, (descriptor, outer, column) in zip(tiles, sources.values(), strict=True):
                    tma.load_tile(descriptor, tile, outer, full, column)
            position.advance()

    def _consume(self, warp: Value, job: Job) -> None:
        spec, position = self.spec, PipelineState(self._pipeline)
        state = steps.State(spec.key_tile, spec.dtype)
        values, keys = PerRow.indices(warp) + job.first_value, PerColumn.indices(spec.key_tile)
        if spec.task == "summaries":
            state.set(where(values - spec.problem.value_width == keys, 1.0, 0.0))
        else:
            state.set(elementwise(_load, *self._places(job, values, at_end=job.is_reversed)))
        for step in loop(0, job.segment.chunks):
            stage = self._stage(position.wait_full())
            stage = stage._replace(values=columns_of(stage.values, warp >> 2))
            self._step(job, job.chunk(step), state, stage, warp)
            ptx.finish_shared_accesses()
            position.release()
        elementwise(_store, state.tile, *self._places(job, values, not job.is_reversed, True))
        tma.wait_sources_read()

    def _step(
        self, job: Job, chunk: Chunk, state: steps.State, stage: steps.Stage, warp: Value
    ) -> None:
        spec, maps, group = self.spec, self.maps, warp >> 2
        item, first_value = chunk.slot * spec.problem.heads + job.head, job.first_value + 64 * group
        address = self._staging + group * self._staging_bytes
        tokens = Tile(address + self._token_offset, CHUNK, 64)
        targets, pending = [], int(self._token_offset > 0)
        if spec.task == "states":
            of_states, of_tokens = (
                ("grad_states", "grad_updates") if job.is_reversed else ("states", "errors")
            )
            staged = SharedMatrix(Tile(address, 64, spec.key_tile), spec.dtype)
            target = Target(maps[of_states], [first_value, item])
            staging.write(warp, (state.tile, staged, target), pending=pending)
            targets.append(Target(maps[of_tokens], [0, 2 * item], first_value))
        if spec.task == ("states" if job.is_reversed else "outputs"):
            targets.append(Target(maps["out"], chunk.coordinates(job.head), first_value))

        def result(*tiles: RegisterTile) -> None:
            matrices = [SharedMatrix(tokens.stage(index), spec.dtype).T for index in range(2)]
            if results := list(zip(tiles, matrices, targets, strict=False)):
                staging.write(warp, *results, pending=pending)
            if spec.task == "states" and has_two_parts(spec.dtype):
                with when(stage.factors.scalars().repeats != 0.0):
                    target = targets[0]._replace(outer=[0, 2 * item + 1])
                    staging.write(warp, (remainder(tiles[0], spec.dtype), matrices[0], target))

        if job.is_reversed:
            steps.backward(state, stage, warp & 3, result)
        else:
            steps.forward(state, stage, warp & 3, result, has_output=spec.task == "outputs")

    def _places(
        self, job: Job, values: PerRow, at_end: bool, is_result: bool = False
    ) -> tuple[RegisterTile, RegisterTile]:
        """The address of each element of the state at one end of the segment, and if it exists.

        Between two segments, that state lies transposed, where only a summary may write.
        """
        spec, problem, states, segment = self.spec, self.spec.problem, self.spec.states, job.segment
        index = segment.index + int(at_end)
        is_inner = (index > 0) & (index < segment.count)
        boundary = chunks.boundary_slots(problem, spec.segments).first(segment.span) + index
        direction = int(job.is_reversed)
        inner = chunks.summary_address(problem, spec.segments, direction, boundary, job.head)
        ends = (states.grad_first, states.grad_last) if job.is_reversed else states[:2]
        outer = chunks.state_address(problem, ends[at_end], segment.span.index, job.head)
        is_left_out = is_result and spec.task != "summaries"
        address = select(is_inner, Int64(0) if is_left_out else inner, outer)
        value_stride = select(is_inner, 4 * problem.key_width, 4)
        key_stride = select(is_inner, 4, 4 * problem.value_width)
        keys = PerColumn.indices(spec.key_tile)
        rows = elementwise(lambda value: address + Int64(value * value_stride), values)
        width = select(address != 0, problem.key_width, Int32(0))
        exists = (values < self._value_channels) & (keys < width)
        return rows + elementwise(Int64, keys * key_stride), exists


def _load(address: Value, exists: Value) -> Value:
    return ptx.load("global", address, Float32, guard=exists)[0]


def _store(value: Value, address: Value, exists: Value) -> None:
    ptx.store("global", address, [value], exists)
