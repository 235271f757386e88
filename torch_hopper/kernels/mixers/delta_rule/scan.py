"""Carries the state of one head along one segment of a sequence, or its gradient back.

A producer warp streams the chunks through a pipeline, and stores each output from the stage that
comes back. A second one loads the remainders of precise chunks. Each consumer warpgroup holds 64
value channels of the state, which no other channel affects, and runs `steps.py` on them.

    task          forwards                   backwards
    outputs       O
    states        each chunk's S and E       each chunk's dS' and dU; dV
    checkpoints   each chunk's S and E       dS' where a CTA of `backward.py` starts
    summaries     what a segment adds to the state, and the matrix by which it multiplies it

That matrix is what becomes of further value channels, which start as the identity and get no
values. Gradients and states take CTAs of their own in one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, COPIES, DeltaScan, Factor
from ...common import ptx, tma
from ...common.dsl import Int64, Value, cta_index, either, loop, minimum, select, when
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import PackedTile, SharedMatrix
from ...common.pipeline import Barrier, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.roles import run_roles, specialised_launch
from ...common.shared import Arena, Tile
from ..sequences import Slots, sequence_map
from ..staging import Target
from . import chunks, pairs, steps
from .chunks import Chunk, Segment, StoredState, matrix_map
from .precision import in_either_precision, in_parts
from .scan_buffers import BARRIER_BYTES, Buffers, RingWriter


class Job(NamedTuple):
    segment: Segment
    head: Value
    key_head: Value
    steps: Value
    buffers: Buffers

    @property
    def is_reversed(self) -> bool:
        return self.buffers.is_reversed


class Scan(Kernel[DeltaScan]):
    def tensor_maps(self) -> Maps:
        spec, problem, workspace = self.spec, self.spec.problem, self.spec.workspace
        items = workspace.slots * problem.heads
        keys, values = problem.key_width, problem.value_width
        rows = {"v": spec.inputs.v}
        maps = pairs.pair_maps(workspace, items)
        if spec.operand_copies:
            maps["copies"] = matrix_map(workspace.copies, spec.operand_copies * items, CHUNK, keys)
        else:
            rows |= {"queries": spec.inputs.q, "keys": spec.inputs.k}
        if spec.task in ("outputs", "states"):
            rows["out"] = spec.out
        if spec.task != "outputs":
            rows["grad_out"] = spec.grad_out
        saved = {"states": keys, "errors": CHUNK} if spec.task in ("states", "checkpoints") else {}
        if spec.task == "states":
            saved |= {"grad_states": keys, "grad_updates": CHUNK}
        for name, columns in saved.items():
            maps[name] = matrix_map(getattr(workspace, name), 2 * items, values, columns, 16)
        for name, tensor in rows.items():
            heads = problem.key_heads if name in ("queries", "keys") else problem.heads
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
        return ptx.ceil_div(self._value_channels, spec.cta_values), spec.problem.heads, slots

    def launch(self) -> Launch:
        parts, heads, slots = self._grid
        ctas = parts * heads * slots * self.spec.segments.directions
        return specialised_launch(ctas, self.spec.warpgroups)

    def run(self, maps: Maps) -> None:
        spec, self.maps, barriers = self.spec, maps, Arena(size=BARRIER_BYTES)
        self._job_index, part = ptx.unsigned_divmod(cta_index(), self._grid[0])
        self._first_value = part * spec.cta_values
        channels = minimum(self._value_channels - self._first_value, spec.cta_values)
        self._busy_groups = ptx.ceil_div(channels, 64)
        directions = (False,) if spec.task == "outputs" else (False, True)
        self._buffers = [Buffers(spec, barriers, x, 4 * self._busy_groups) for x in directions]
        initialise_pipelines(barriers)

        def consume(warp: Value) -> None:
            with when(warp >> 2 < self._busy_groups):
                self._on_job(partial(self._consume, warp))

        producers = [partial(self._on_job, x) for x in (self._produce, self._produce_remainders)]
        run_roles(producers, consume, spec.warpgroups, busy_producers=True)

    def _on_job(self, work: Callable[[Job], None]) -> None:
        """A summary's slot is the boundary at which its scan leaves the segment."""
        spec, problem, segments = self.spec, self.spec.problem, self.spec.segments
        (_, heads, slots), summarises = self._grid, spec.task == "summaries"
        rest, head = ptx.unsigned_divmod(self._job_index, heads)
        direction, slot = ptx.unsigned_divmod(rest, slots)
        span, index = Slots(problem.sequences, CHUNK * segments.chunks, summarises).locate(slot)
        key_head = chunks.key_head_of(problem, head)

        def run(is_reversed: bool) -> None:
            segment = Segment.of(span, index - int(summarises and not is_reversed), segments)
            count, exists = segment.chunks, (index >= int(summarises)) & (index < segment.count)
            if spec.task == "checkpoints" and is_reversed:  # nothing starts in the first piece
                count = minimum(count, segment.first_chunk + count - spec.pieces.chunks)
                exists &= (count > 0) & (Segment.of(span, 0, spec.pieces).count > 1)
            with when(exists):
                work(Job(segment, head, key_head, count, self._buffers[is_reversed]))

        if spec.task == "outputs":
            run(False)
        else:
            either(direction == 0, partial(run, False), partial(run, True))

    def _chunk(self, job: Job, step: Value) -> tuple[Chunk, Value]:
        """And its item."""
        chunk = job.segment.chunk(self.spec.problem.sequences, step, job.is_reversed)
        return chunk, chunk.slot * self.spec.problem.heads + job.head

    def _load_operands(
        self, job: Job, step: Value, tiles: dict[str, Tile], part: int, full: Barrier
    ) -> None:
        spec, maps, (chunk, item) = self.spec, self.maps, self._chunk(job, step)
        for name, tile in tiles.items():
            if name in pairs.NAMES:
                boxes = pairs.boxes(maps, tile, item, name, part)
            elif spec.operand_copies:
                copy = spec.operand_copies * item + (COPIES[name] + part)
                boxes = [(tile, Target(maps["copies"], [0, copy]))]
            else:
                boxes = [(tile, Target(maps[name], chunk.coordinates(job.key_head)))]
            for box, source in boxes:
                tma.load_tile(source.descriptor, box, source.outer, full)

    def _for_each_panel(self, values: Tile, work: Callable[[Tile, Value], None]) -> None:
        """`work` gets a warpgroup's values, and the first of their channels."""
        for group in range(self.spec.warpgroups):
            with when(self._busy_groups > group):
                panel = Tile(values.from_panel(group).address, CHUNK, 64)
                work(panel, self._first_value + 64 * group)

    def _produce(self, job: Job) -> None:
        buffers, position = job.buffers, PipelineState(job.buffers.pipeline)
        for step in loop(0, job.steps + buffers.stages * buffers.has_output):
            index = position.wait_empty()
            with when(ptx.elected()):
                if buffers.has_output:
                    with when(step >= buffers.stages):
                        self._store_output(job, step - buffers.stages, buffers.values(index))
                with when(step < job.steps):
                    self._load_stage(job, step, index, position.full)
            position.advance()
        tma.wait_sources_read()

    def _store_output(self, job: Job, step: Value, values: Tile) -> None:
        out, outer = self.maps["out"], self._chunk(job, step)[0].coordinates(job.head)
        self._for_each_panel(
            values, lambda x, first: tma.store_tile(out, x.address, [first, *outer])
        )
        tma.commit_stores()

    def _load_stage(self, job: Job, step: Value, index: Value, full: Barrier) -> None:
        buffers, (chunk, item) = job.buffers, self._chunk(job, step)
        tiles, size = buffers.operands(index), buffers.factor_bytes
        fixed_bytes = size + sum(tile.size for tile in tiles.values())
        full.arrive_expecting(self._busy_groups * (2 * CHUNK * 64) + fixed_bytes)
        factors = chunks.factor_address(self.spec.workspace, item, Factor.DECAY)
        tma.load_bytes(buffers.factors(index).address + int(Factor.DECAY), factors, size, full)
        self._load_operands(job, step, tiles, 0, full)
        tma.wait_sources_read()
        source, outer = (
            self.maps["grad_out" if job.is_reversed else "v"],
            chunk.coordinates(job.head),
        )
        self._for_each_panel(
            buffers.values(index),
            lambda tile, first: tma.load_tile(source, tile, outer, full, first),
        )

    def _produce_remainders(self, job: Job) -> None:
        tiles, position = job.buffers.remainders, PipelineState(job.buffers.remainder_pipeline)
        for step in loop(0, job.steps):
            with when(chunks.is_precise(self.spec.workspace, self._chunk(job, step)[1])):
                position.wait_empty()
                with when(ptx.elected()):
                    position.full.arrive_expecting(sum(tile.size for tile in tiles.values()))
                    self._load_operands(job, step, tiles, 1, position.full)
                position.advance()

    def _consume(self, warp: Value, job: Job) -> None:
        spec, buffers, state = self.spec, job.buffers, steps.State(self.spec.key_tile)
        position, remainders = map(PipelineState, (buffers.pipeline, buffers.remainder_pipeline))
        values, writer = PerRow.indices(warp) + self._first_value, buffers.writer(warp)
        if spec.task == "summaries":
            keys = PerColumn.indices(spec.key_tile)
            state.set(where(values - spec.problem.value_width == keys, 1.0, 0.0))
        else:
            state.set(self._state_at(job, at_end=job.is_reversed).load(values, spec.key_tile))

        def run(step: Value, index: Value, is_precise: bool) -> None:
            if is_precise:
                remainders.wait_full()
            self._step(job, step, state, buffers.stage(index, is_precise), warp, writer)
            if is_precise:
                remainders.release()

        for step in loop(0, job.steps):
            index = position.wait_full()
            in_either_precision(buffers.factors(index).is_precise, partial(run, step, index))
            ptx.finish_shared_accesses()
            position.release()
            if spec.task == "checkpoints" and job.is_reversed:
                self._write_checkpoint(job, self._chunk(job, step)[0], values, state)
        self._state_at(job, not job.is_reversed, is_result=True).store(values, state.tile)
        tma.wait_sources_read()

    def _step(
        self,
        job: Job,
        step: Value,
        state: steps.State,
        stage: steps.Stage,
        warp: Value,
        writer: RingWriter,
    ) -> None:
        buffers, item = job.buffers, self._chunk(job, step)[1]
        names = ("grad_states", "grad_updates") if job.is_reversed else ("states", "errors")

        def save(name: str, first_column: int, parts: list[PackedTile]) -> None:
            for index, part in enumerate(parts if buffers.saves_states else ()):
                outer = [self._first_value + 16 * warp, 2 * item + index]
                writer.write(part, self.maps[name], first_column, outer)

        def result(tile: RegisterTile) -> None:
            if buffers.has_output:
                out = tile * stage.factors.columns(Factor.BETA) if job.is_reversed else tile
                SharedMatrix(stage.values.tile, self.spec.dtype).T.store(out, warp)
            if buffers.saves_states:
                save(names[1], 0, in_parts(tile, stage.is_precise))

        run = steps.backward if job.is_reversed else steps.forward
        run(state, stage, warp, partial(save, names[0]), result)

    def _write_checkpoint(self, job: Job, chunk: Chunk, values: PerRow, state: steps.State) -> None:
        problem, pieces = self.spec.problem, self.spec.pieces
        index, within = ptx.unsigned_divmod(chunk.position, CHUNK * pieces.chunks)
        with when(within == 0):
            boundary = chunks.boundary_slots(problem, pieces).first(chunk.span) + index
            address = chunks.summary_address(problem, pieces, 0, boundary, job.head)
            rows = elementwise(lambda x: ptx.advanced(address, (x, 4 * problem.key_width)), values)
            has_key = PerColumn.indices(self.spec.key_tile) < problem.key_width
            state.tile.store(rows, (values < problem.value_width) & has_key)

    def _state_at(self, job: Job, at_end: bool, is_result: bool = False) -> StoredState:
        """At one end of the segment. Between two segments, only a summary may write."""
        spec, problem, states, segment = self.spec, self.spec.problem, self.spec.states, job.segment
        ends = (states.grad_first, states.grad_last) if job.is_reversed else states[:2]
        direction = int(job.is_reversed)
        inner, is_inner = segment.boundary(problem, spec.segments, direction, job.head, at_end)
        if is_result and spec.task != "summaries":
            inner = Int64(0)
        outer = chunks.state_address(problem, ends[at_end], segment.span.index, job.head)
        return StoredState(problem, select(is_inner, inner, outer), is_inner, self._value_channels)
