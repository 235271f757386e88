"""Carries the states of one or two strips of a group along one segment of a sequence.

    producer warps   one for each stage: b, c and x by TMA, and the block's factors from dt
    consumers        a warpgroup for each strip, whose state stays in its registers
    shared memory    the stages; for each warpgroup, its state in 16 bits, and its output

A sequence that is split is scanned twice. The first launch only *summarises* each segment, from a
state of zero. In the second, a segment starts by applying the summaries before it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.mamba2 import BLOCK, CHUNK, STRIP, Mamba2Scan
from ...common import ptx, tma, wgmma
from ...common.dsl import (
    Float32,
    Int32,
    Value,
    Var,
    cta_index,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.roles import specialised_launch
from ...common.shared import Arena
from ...common.wgmma import Registers
from .. import staging
from ..sequences import Slots, Span, sequence_map
from ..staging import Target
from . import work
from .factors import Factor, Factors, load_steps, log2_rate, of_head
from .work import Producer, Strip

_MOST_STAGES = 4


class Job(NamedTuple):
    span: Span
    segment: Value
    segments: Value
    """Of its sequence."""
    first_boundary: Value
    """The slot that its sequence's start would have."""
    start: Value
    blocks: Value
    group: Value
    first_strip: Value
    """In its group."""


class Stage(NamedTuple):
    queries: SharedMatrix
    keys: SharedMatrix
    values: SharedMatrix
    factors: Factors


class Scan(Kernel[Mamba2Scan]):
    def tensor_maps(self) -> Maps:
        spec, problem = self.spec, self.spec.problem
        tensors = {"keys": (spec.keys, problem.groups), "values": (spec.values, problem.heads)}
        if not spec.states_only:
            tensors |= {"queries": (spec.queries, problem.groups), "out": (spec.out, problem.heads)}
        maps = {
            name: sequence_map(tensor, problem.sequences, heads, BLOCK, 64)
            for name, (tensor, heads) in tensors.items()
        }
        # A descriptor needs an address even where it is not used.
        states = select(spec.chunk_states != 0, spec.chunk_states, spec.values.address)
        return maps | {"states": work.states_map(problem, states, spec.chunk_slots)}

    @property
    def _group_ctas(self) -> Value:
        return ptx.ceil_div(work.group_strips(self.spec.problem), self.spec.warpgroups)

    def launch(self) -> Launch:
        ctas = self.spec.segments.slots * self.spec.problem.groups * self._group_ctas
        return specialised_launch(ctas, self.spec.warpgroups)

    def run(self, maps: Maps) -> None:
        spec, arena, strips = self.spec, Arena(), self.spec.warpgroups
        self._maps, self._is_reversed = maps, spec.is_reversed != 0
        self._states = arena.tiles(STRIP, spec.state_tile, strips)
        self._outs = arena.tiles(BLOCK, STRIP, 0 if spec.states_only else strips)
        factor_bytes = strips * Factors(0, BLOCK).size
        tile_bytes = 2 * BLOCK * ((2 - spec.states_only) * spec.state_tile + strips * STRIP)
        stages = min(arena.free // (tile_bytes + factor_bytes + 16), _MOST_STAGES)
        self._queries = arena.tiles(BLOCK, spec.state_tile, 0 if spec.states_only else stages)
        self._keys = arena.tiles(BLOCK, spec.state_tile, stages)
        self._values = arena.tiles(BLOCK, STRIP, stages * strips)
        self._factors = Factors(arena.take(stages * factor_bytes), BLOCK)
        self._pipeline = Pipeline(arena, stages).add_producers(2).add_consumers(4 * strips)
        initialise_pipelines(arena)
        producer, consumer = (
            partial(self._on_job, role) for role in (self._produce, self._consume)
        )
        work.run_warps(producer, consumer, strips)

    def _stage(self, index: Value, strip: Value) -> Stage:
        spec = self.spec
        of_strip = index * spec.warpgroups + strip
        tiles = self._queries.stage(index), self._keys.stage(index), self._values.stage(of_strip)
        queries, keys, values = (SharedMatrix(tile, spec.dtype) for tile in tiles)
        return Stage(queries, keys, values, self._factors.stage(of_strip))

    def _on_job(self, role: Callable[[Job, Value], None], warp: Value) -> None:
        """A summary's slot is the boundary at which its scan leaves the segment."""
        spec, sequences, rows = self.spec, self.spec.problem.sequences, self.spec.segments.rows
        rest, part = ptx.unsigned_divmod(cta_index(), self._group_ctas)
        slot, group = ptx.unsigned_divmod(rest, spec.problem.groups)
        span, index = Slots(sequences, rows, spec.summarises).locate(slot)
        segments = maximum(ptx.ceil_div(span.length, rows), 1)
        with when((index >= spec.summarises) & (index < segments)):
            segment = index - select(self._is_reversed, 0, spec.summarises)
            blocks = ptx.ceil_div(minimum(span.length - segment * rows, rows), BLOCK)
            boundary = Slots(sequences, rows, are_boundaries=True).first(span)
            strips = group, part * spec.warpgroups
            role(Job(span, segment, segments, boundary, segment * rows, blocks, *strips), warp)

    def _strip(self, job: Job, index: Value) -> Strip:
        """A group's odd last strip is computed twice."""
        count = work.group_strips(self.spec.problem)
        index = minimum(job.first_strip + index, count - 1)
        return Strip.numbered(self.spec.problem, job.group * count + index)

    def _position(self, job: Job, step: Value) -> Value:
        return job.start + BLOCK * select(self._is_reversed, job.blocks - 1 - step, step)

    def _produce(self, job: Job, warp: Value) -> None:
        spec, maps, span = self.spec, self._maps, job.span
        producer = Producer(self._pipeline, warp)
        strips = [self._strip(job, index) for index in range(spec.warpgroups)]
        stages = [self._stage(producer.stage, index) for index in range(spec.warpgroups)]
        rates = [log2_rate(spec.problem, strip.head) for strip in strips]
        for step in producer.steps(job.blocks):
            position = self._position(job, step)
            steps = [
                load_steps(spec.problem, span, position, strip.head, BLOCK) for strip in strips
            ]
            of_group = span.coordinates(position, job.group)
            loads = [(stages[0].keys.tile, Target(maps["keys"], of_group))]
            if not spec.states_only:
                loads.append((stages[0].queries.tile, Target(maps["queries"], of_group)))
            for stage, (head, channel) in zip(stages, strips, strict=True):
                source = Target(maps["values"], span.coordinates(position, head), channel)
                loads.append((stage.values.tile, source))
            with producer.filling(loads):
                for stage, of_strip, rate in zip(stages, steps, rates, strict=True):
                    stage.factors.write(of_strip, rate, self._is_reversed)

    def _consume(self, job: Job, warp: Value) -> None:
        spec, problem, warpgroup = self.spec, self.spec.problem, warp >> 2
        strip, reader = self._strip(job, warpgroup), PipelineState(self._pipeline)
        state = _State(spec, job, strip, warp & 3)
        staged = SharedMatrix(self._states.stage(warpgroup), spec.dtype)
        staged_out = SharedMatrix(self._outs.stage(warpgroup), spec.dtype)
        first_slot = Slots(problem.sequences, CHUNK).first(job.span)
        if not spec.states_only:
            outputs = _Outputs(warp & 3, self._is_reversed, of_head(problem.d, strip.head))
            with staging.filling(warp):
                staged.store(state.tile, warp & 3)
        for step in loop(0, job.blocks):
            position = self._position(job, step)
            enters_chunk = (step == 0) | (position & BLOCK == BLOCK * spec.is_reversed)
            with when(enters_chunk & (spec.chunk_states != 0)):
                if spec.states_only:
                    with staging.filling(warp):
                        staged.store(state.tile, warp & 3)
                slot = first_slot + ptx.unsigned_divmod(position, CHUNK)[0]
                place = [strip.channel, slot * problem.heads + strip.head]
                staging.send(warp, (staged.tile, Target(self._maps["states"], place)))
            stage = self._stage(reader.wait_full(), warpgroup)
            if spec.states_only:
                state.start(state.prepare_update(stage), stage.keys, accumulate=True)
                wgmma.finish(state)
            else:
                out = outputs.of_block(stage, state, staged)
            ptx.finish_shared_accesses()
            reader.release()
            if not spec.states_only:
                with staging.filling(warp):
                    staged_out.store(out, warp & 3)
                    staged.store(state.tile, warp & 3)
                place = job.span.coordinates(position, strip.head)
                staging.send(
                    warp, (staged_out.tile, Target(self._maps["out"], place, strip.channel))
                )
        state.leave()
        tma.wait_sources_read()


class _State(Accumulator):
    """A strip's, in fp32. It begins as the one that enters the job's segment."""

    def __init__(self, spec: Mamba2Scan, job: Job, strip: Strip, warp: Value) -> None:
        super().__init__(spec.state_tile)
        self._spec, self._job, self._strip, self._warp = spec, job, strip, warp
        self._decay, self._is_reversed = Var(Float32(1)), spec.is_reversed != 0
        self._segments_before = select(
            self._is_reversed, job.segments - 1 - job.segment, job.segment
        )
        with when(spec.first_state != 0):
            self.set(self._load(spec.first_state, job.span.index))
        for step in loop(0, select(spec.summarises != 0, 0, self._segments_before)):
            boundary = self._boundary_after(step)
            (decay,) = ptx.load("global", self._decay_address(boundary), Float32)
            self.set(self.tile * decay + self._load(spec.segments.summaries, boundary))

    def _boundary_after(self, step: Value) -> Value:
        """The slot of the one at which the scan leaves its n-th segment."""
        job = self._job
        return job.first_boundary + select(self._is_reversed, job.segments - 1 - step, step + 1)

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

    def prepare_update(self, stage: Stage) -> PackedTile:
        """Decays the state. What this returns, times the keys, is still to be added."""
        decay = stage.factors.decay()
        weighted = PackedTile(BLOCK, self._spec.dtype)
        weighted.pack(stage.values.T.load(self._warp) * stage.factors.columns(Factor.WRITE))
        self._decay.set(self._decay.get() * decay)
        self.set(self.tile * decay)
        return weighted

    def leave(self) -> None:
        spec, job = self._spec, self._job
        with when((self._segments_before == job.segments - 1) & (spec.last_state != 0)):
            self.tile.store(*self._places(spec.last_state, job.span.index))
        if spec.states_only:
            with when(spec.summarises != 0):
                boundary = self._boundary_after(self._segments_before)
                self.tile.store(*self._places(spec.segments.summaries, boundary))
                is_first = (self._warp == 0) & (ptx.lane_index() == 0)
                ptx.store("global", self._decay_address(boundary), [self._decay.get()], is_first)


class _Outputs:
    def __init__(self, warp: Value, is_reversed: Value, skip: Value) -> None:
        self._warp, self._skip = warp, skip
        distances = PerRow.indices(warp) - PerColumn.indices(BLOCK)
        is_seen = where(is_reversed, -distances, distances) >= 0
        self._seen = Registers(1, Int32(0))
        """A bit for each of the thread's pairs of tokens."""
        self._seen.set([sum(select(x, Int32(1), 0) << i for i, x in enumerate(is_seen))])

    def _masked(self, pairs: RegisterTile) -> RegisterTile:
        self._seen.pin()  # or each bit would get a register of its own
        (bits,) = self._seen.get()
        return RegisterTile(select(bits >> i & 1 != 0, x, 0.0) for i, x in enumerate(pairs))

    def of_block(self, stage: Stage, state: _State, staged: SharedMatrix) -> RegisterTile:
        """It also advances the state. `staged` holds that from before."""
        warp, factors = self._warp, stage.factors
        scores, out = Accumulator(BLOCK), Accumulator(STRIP)
        scores.start(stage.queries, stage.keys.T, accumulate=False)
        out.start(stage.queries, staged.T, accumulate=False)
        weighted = state.prepare_update(stage)
        state.pin()
        weighted.pin()
        wgmma.finish(scores, out)
        state.start(weighted, stage.keys, accumulate=True)
        decays = elementwise(ptx.exp2, factors.rows(Factor.LOG, warp) - factors.columns(Factor.LOG))
        weights = PackedTile(BLOCK, staged.dtype)
        weights.pack(self._masked(scores.tile * decays * factors.columns(Factor.COLUMN_STEP)))
        out.set(out.tile * factors.rows(Factor.READ, warp))
        out.start(weights, stage.values, accumulate=True)
        wgmma.finish(out, state)
        return out.tile * factors.rows(Factor.ROW_STEP, warp) + stage.values.load(warp) * self._skip
