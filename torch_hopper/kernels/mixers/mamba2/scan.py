"""Carries the states of one or two strips of a group along one segment of a sequence.

    producer warps     one for each stage: b, c and x by TMA, and the block's factors from dt;
                       it also stores the output, which has taken the place of x
    weights warpgroup  C B^T * L of each strip, which does not depend on the state
    state warpgroups   one for each strip, whose state stays in its registers
    shared memory      the stages; a ring of weights; each strip's state, on its way to memory

The output is computed transposed, so the state and x are left operands, and a warp never waits for
another of its warpgroup. A sequence that is split is scanned twice. The first launch only
*summarises* each segment, from a state of zero. In the second, a segment starts by applying the
summaries before it.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.mamba2 import BLOCK, CHUNK, STRIP, Mamba2Scan
from ...common import ptx, tma, wgmma
from ...common.dsl import (
    Int32,
    Value,
    Var,
    cta_index,
    either,
    instruction,
    loop,
    minimum,
    select,
    set_register_limit,
    when,
)
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.roles import specialised_launch
from ...common.shared import Arena
from ...common.wgmma import Registers
from ..sequences import Slots, sequence_map
from ..staging import columns_of
from . import work
from .factors import Factor, Factors, load_steps, log2_rate, of_head
from .scaled import ScaledTile
from .segments import Segment, State
from .work import SAVED_DTYPE, Producer, Strip

_MOST_STAGES, _WEIGHT_STAGES = 4, 2
_PACKED_COLUMNS = 128
"""Of the state at a time. More would not fit the registers."""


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
        if self._saves_states:  # a descriptor needs an address even where it is not used
            states = select(spec.chunk_states != 0, spec.chunk_states, spec.values.address)
            maps["states"] = work.states_map(problem, states, spec.chunk_slots, rows=16)
        return maps

    @property
    def _saves_states(self) -> bool:
        return self.spec.states_only != self.spec.is_reversed

    @property
    def _group_ctas(self) -> Value:
        return ptx.ceil_div(work.group_strips(self.spec.problem), self.spec.cta_strips)

    def launch(self) -> Launch:
        spec = self.spec
        ctas = spec.segments.slots * spec.problem.groups * self._group_ctas
        return specialised_launch(ctas, spec.most_strips + (not spec.states_only))

    def run(self, maps: Maps) -> None:
        spec, self._maps = self.spec, maps
        rest, part = ptx.unsigned_divmod(cta_index(), self._group_ctas)
        self._slot, self._group = ptx.unsigned_divmod(rest, spec.problem.groups)
        count, first = work.group_strips(spec.problem), part * spec.cta_strips
        self._first_strip = self._group * count + first
        self._strips = minimum(count - first, spec.cta_strips)
        self._allocate(Arena())
        await_earlier_kernels()
        warp, first_state_warp = ptx.warp_index(), 4 if spec.states_only else 8
        registers = 232 if spec.states_only or spec.most_strips == 1 else 184

        def run(role: Callable[[Segment, Value], None], first_warp: int, limit: int) -> None:
            if not spec.states_only or spec.most_strips > 1:
                set_register_limit(limit, rises=role == self._carry_state)
            segment = Segment.of_slot(spec, self._slot)
            with when(segment.exists & (warp < first_state_warp + 4 * self._strips)):
                role(segment, warp - first_warp)

        others = partial(run, self._carry_state, first_state_warp, registers)
        if not spec.states_only:
            others = partial(either, warp < 8, partial(run, self._weigh, 4, 104), others)
        either(warp < 4, partial(run, self._produce, 0, 40), others)

    def _allocate(self, arena: Arena) -> None:
        spec, strips, has_outputs = self.spec, self.spec.most_strips, not self.spec.states_only
        self._saved = arena.tiles(STRIP, spec.state_tile, strips * self._saves_states)
        self._weights = arena.tiles(BLOCK, BLOCK, has_outputs * _WEIGHT_STAGES * strips)
        factor_bytes = strips * Factors(0, BLOCK).size
        tile_bytes = 2 * BLOCK * ((1 + has_outputs) * spec.state_tile + strips * STRIP)
        stages = min(arena.free // (tile_bytes + factor_bytes + 32), _MOST_STAGES)
        self._queries = arena.tiles(BLOCK, spec.state_tile, has_outputs * stages)
        self._keys = arena.tiles(BLOCK, spec.state_tile, stages)
        self._values = arena.tiles(BLOCK, STRIP, stages * strips)
        self._factors = Factors(arena.take(stages * factor_bytes), BLOCK)
        # The weights are done with a stage before the states are, so only those release it.
        self._pipeline = Pipeline(arena, stages).add_producers(2).add_consumers(4 * self._strips)
        self._weight_pipeline = Pipeline(arena, _WEIGHT_STAGES).add_producers(4)
        self._weight_pipeline.add_consumers(4 * self._strips)
        initialise_pipelines(arena)

    def _stage(self, index: Value, strip: Value) -> Stage:
        spec = self.spec
        of_strip = index * spec.most_strips + strip
        tiles = self._queries.stage(index), self._keys.stage(index), self._values.stage(of_strip)
        queries, keys, values = (SharedMatrix(tile, spec.dtype) for tile in tiles)
        return Stage(queries, keys, values, self._factors.stage(of_strip))

    def _weights_of(self, index: Value, strip: Value) -> SharedMatrix:
        tile = self._weights.stage(index * self.spec.most_strips + strip)
        return SharedMatrix(tile, self.spec.dtype)

    def _strip(self, index: Value) -> Strip:
        index = minimum(index, self._strips - 1)
        return Strip.numbered(self.spec.problem, self._first_strip + index)

    def _position(self, segment: Segment, step: Value) -> Value:
        return segment.start + BLOCK * (
            segment.blocks - 1 - step if self.spec.is_reversed else step
        )

    def _produce(self, segment: Segment, warp: Value) -> None:
        spec, maps, span = self.spec, self._maps, segment.span
        producer, held = Producer(self._pipeline, warp), Var(Int32(-1))
        strips = [self._strip(index) for index in range(spec.most_strips)]
        stages = [self._stage(producer.stage, index) for index in range(spec.most_strips)]
        rates = [log2_rate(spec.problem, strip.head) for strip in strips]
        shared = {"keys": stages[0].keys.tile}
        shared |= {} if spec.states_only else {"queries": stages[0].queries.tile}
        size = sum(tile.size for tile in shared.values()) + self._strips * self._values.size

        def store_outputs() -> None:
            """Those of the block at the position `held`."""
            for index, (stage, (head, channel)) in enumerate(zip(stages, strips, strict=True)):
                with when((held.get() >= 0) & (index < self._strips)):
                    place = [channel, *span.coordinates(held.get(), head)]
                    tma.store_tile(maps["out"], stage.values.tile.address, place)
            tma.commit_stores()

        def load(position: Value) -> None:
            full = producer.position.full
            full.arrive_expecting(size)
            for name, tile in shared.items():
                tma.load_tile(maps[name], tile, span.coordinates(position, self._group), full)
            tma.wait_sources_read()
            for index, (stage, (head, channel)) in enumerate(zip(stages, strips, strict=True)):
                with when(index < self._strips):
                    place = span.coordinates(position, head)
                    tma.load_tile(maps["values"], stage.values.tile, place, full, channel)

        for step in producer.steps(segment.blocks):
            position = self._position(segment, step)
            steps = [load_steps(spec.problem, span, position, x.head, BLOCK) for x in strips]
            producer.position.wait_empty()
            with when(ptx.elected()):
                if not spec.states_only:
                    store_outputs()
                load(position)
            for stage, of_strip, rate in zip(stages, steps, rates, strict=True):
                stage.factors.write(of_strip, rate, spec.is_reversed)
            producer.finish_filling()
            held.set(position)
        if not spec.states_only:
            with when(held.get() >= 0):
                producer.position.wait_empty()
                with when(ptx.elected()):
                    store_outputs()
                    tma.wait_sources_read()

    def _weigh(self, segment: Segment, warp: Value) -> None:
        """The state warpgroups wait for this one, so it masks pairs of weights, by their bits."""
        reader, writer = PipelineState(self._pipeline), PipelineState(self._weight_pipeline)
        masks, scores = _pair_masks(warp, self.spec.is_reversed), Accumulator(BLOCK)

        def decays_of(strip: int) -> RegisterTile:
            factors = self._stage(reader.stage, strip).factors
            return elementwise(
                ptx.exp2, factors.rows(Factor.LOG, warp) - factors.columns(Factor.LOG)
            )

        def store(strip: int, decays: RegisterTile) -> None:
            weights = PackedTile(BLOCK, self.spec.dtype)
            weights.set(
                map(operator.and_, (scores.tile * decays).packed(weights.dtype), masks.get())
            )
            self._weights_of(writer.stage, strip).store(weights, warp)

        for _ in loop(0, segment.blocks):
            stage = self._stage(reader.wait_full(), 0)
            scores.start(stage.queries, stage.keys.T, accumulate=False)
            first = Accumulator(BLOCK)
            first.set(decays_of(0))
            first.pin()
            writer.wait_empty()
            wgmma.finish(scores)
            store(0, first.tile)
            for strip in range(1, self.spec.most_strips):
                with when(strip < self._strips):
                    store(strip, decays_of(strip))
            ptx.finish_shared_accesses()
            writer.full.arrive()
            reader.advance()
            writer.advance()

    def _carry_state(self, segment: Segment, warp: Value) -> None:
        spec, index, warp = self.spec, warp >> 2, warp & 3
        strip, reader = self._strip(index), PipelineState(self._pipeline)
        state, weights = State(spec, segment, strip, warp), PipelineState(self._weight_pipeline)
        first_slot = Slots(spec.problem.sequences, CHUNK).first(segment.span)
        skip = of_head(spec.problem.d, strip.head)
        for step in loop(0, segment.blocks):
            if self._saves_states:
                position = self._position(segment, step)
                enters_chunk = (step == 0) | (position & BLOCK == BLOCK * spec.is_reversed)
                with when(enters_chunk & (spec.chunk_states != 0)):
                    slot = first_slot + ptx.unsigned_divmod(position, CHUNK)[0]
                    self._save(state, index, warp, strip, slot)
            block = _Block(spec, self._stage(reader.wait_full(), index), state, warp)
            if spec.states_only:
                block.update_state()
            else:
                block.advance(lambda: self._weights_of(weights.wait_full(), index), skip)
            ptx.finish_shared_accesses()
            reader.release()
            if not spec.states_only:
                weights.release()
        state.leave()
        tma.wait_sources_read()

    def _save(self, state: State, index: Value, warp: Value, strip: Strip, slot: Value) -> None:
        """Each warp sends its own rows."""
        tile, entry = self._saved.stage(index), slot * self.spec.problem.heads + strip.head
        tma.wait_sources_read()
        ptx.sync_warp()
        SharedMatrix(tile, SAVED_DTYPE).store(state.tile, warp)
        ptx.finish_shared_accesses()
        with when(ptx.elected()):
            for column in range(0, tile.columns, tile.panel):
                source = tile.from_row(16 * warp).address + tile.offset(0, column)
                place = [column, strip.channel + 16 * warp, entry]
                tma.store_tile(self._maps["states"], source, place)
            tma.commit_stores()


def _pair_masks(warp: Value, is_reversed: bool) -> Registers:
    """For a packed tile: ones where the row's token sees the column's."""
    rows, columns = PerRow.indices(warp), PerColumn.indices(BLOCK)
    halves = where(rows <= columns if is_reversed else rows >= columns, Int32(0xFFFF), 0).values
    masks = Registers(BLOCK // 4, Int32(0))
    masks.set(low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True))
    masks.pin()
    return masks


def _load_transposed(matrix: SharedMatrix, warp: Value) -> list[Value]:
    """As `matrix.T.load`, but still packed."""
    text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
    lane, tile = ptx.lane_index(), matrix.tile
    row, offset = lane & 7 | lane >> 4 << 3, 32 * warp + 2 * (lane & 8)
    blocks = (
        tile.from_row(first).lane_address(row, 0, offset) for first in range(0, tile.rows, 16)
    )
    return [word for at in blocks for word in instruction(text, at, outputs=[Int32] * 4)]


class _Block:
    """A state warpgroup's work on one stage. Its tiles have a row for each channel."""

    def __init__(self, spec: Mamba2Scan, stage: Stage, state: State, warp: Value) -> None:
        self._spec, self._stage, self._state, self._warp = spec, stage, state, warp
        self._values = PackedTile(BLOCK, spec.dtype)

    def _unpacked_values(self) -> RegisterTile:
        self._values.pin()  # or they would stay unpacked, in twice the registers
        return RegisterTile(ptx.unpack(self._values.get(), self._spec.dtype))

    def _prepare_update(self) -> ScaledTile:
        """Decays the state. What this returns, times the keys, is still to be added."""
        state, factors = self._state, self._stage.factors
        self._values.set(_load_transposed(self._stage.values, self._warp))
        weighted = self._unpacked_values() * factors.columns(Factor.WRITE)
        scaled, decay = ScaledTile(weighted, self._spec.dtype), factors.decay()
        state.decay.set(state.decay.get() * decay)
        state.set(state.tile * (scaled.inverse * decay))
        return scaled

    def update_state(self) -> None:
        state, weighted = self._state, self._prepare_update()
        state.start(weighted, self._stage.keys, accumulate=True)
        wgmma.finish(state)
        state.set(state.tile * weighted.scale)

    def _start_reading(self, out: Accumulator) -> ScaledTile:
        """Starts `out = state @ queries.T`, in the units of what this returns."""
        spec, values = self._spec, self._state.get()
        columns = min(spec.state_tile, _PACKED_COLUMNS)
        packed = ScaledTile(RegisterTile(values[: columns // 2]), spec.dtype)
        out.start(packed, columns_of(self._stage.queries, 0, columns).T, accumulate=False)
        if columns < spec.state_tile:
            wgmma.finish(out)
            scale, packed = (
                packed.scale,
                ScaledTile(RegisterTile(values[columns // 2 :]), spec.dtype),
            )
            out.set(out.tile * scale * packed.inverse)
            out.start(packed, columns_of(self._stage.queries, 1, columns).T, accumulate=True)
        return packed

    def advance(self, await_weights: Callable[[], SharedMatrix], skip: Value) -> None:
        """Updates the state, and leaves the output in the place of the values."""
        spec, state, factors, out = self._spec, self._state, self._stage.factors, Accumulator(BLOCK)
        read, weighted = self._start_reading(out), self._prepare_update()
        state.pin()
        weighted.pin()
        wgmma.finish(out)
        state.start(weighted, self._stage.keys, accumulate=True)
        total = out.tile * read.scale * factors.columns(Factor.READ)
        if spec.is_reversed:
            out.set(total)
            out.start(self._values, await_weights().T, accumulate=True)
            wgmma.finish(out, state)
            total = out.tile * factors.columns(Factor.STEP) + self._unpacked_values() * skip
        else:
            values = self._unpacked_values()
            stepped = ScaledTile(values * factors.columns(Factor.STEP), spec.dtype)
            out.set((total + values * skip) * stepped.inverse)
            out.start(stepped, await_weights().T, accumulate=True)
            wgmma.finish(out, state)
            total = out.tile * stepped.scale
        state.set(state.tile * weighted.scale)
        self._stage.values.T.store(total, self._warp)
