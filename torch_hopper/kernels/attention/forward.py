"""The attention forward kernel.

    warp 0         plans tiles; loads Q  --work queue-->  every other warp
    warps 1, 2     stream K and V        --rings------->  consumers
    warpgroups 1+  64 queries each: S = Q K^T, P = softmax(S), O += P V

Shared memory holds the rings of Q, K and V; O goes out from registers.

A step starts the next S and the previous P V together, and computes the softmax while P V runs.
Warpgroups start their steps in turns, so one's softmax also hides behind another's products. The
steps run on across tiles: a tile's last P V shares its step with the next tile's first S.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import AttentionForward, Problem
from ..common import ptx, tma, wgmma
from ..common.control import Value, Var, loop, repeat_while, select, when
from ..common.launch import (
    Strided,
    device,
    host,
    launch_specialised,
    run_roles,
    scalar_arguments,
    tensor_argument,
)
from ..common.shared import Arena
from ..common.sync import Cursor, Turns
from ..common.tma import MapArgument
from ..common.wgmma import Registers, by_columns, by_rows, row_of
from .dropout import Dropout
from .loading import Stream, producer_roles, sequence_map
from .schedule import Schedule
from .scores import Block, ScoreChange, Units
from .softmax import OnlineSoftmax, add_sink
from .storing import Output, Storer, output_map
from ..common.queue import WorkQueue
from .work import Work


class Forward:
    def __init__(self, spec: AttentionForward) -> None:
        self.spec, self.tiling = spec, spec.tiling

    def arguments(self) -> tuple:
        tensors = [tensor_argument(self.spec.dtype, 4) for _ in ("q", "k", "v", "out")]
        return *tensors, tensor_argument("float32", 3, alignment=4), scalar_arguments(Problem)

    @host
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        problem: tuple,
        stream: Any,
    ) -> None:
        spec, tiling, problem = self.spec, self.tiling, Problem(*problem)
        schedule = Schedule.create(problem, q, k, q.shape[2], tiling, transposed=False)
        kernel = self.fmha_forward(
            sequence_map(q, problem, tiling.rows, spec.head_dim),
            sequence_map(k, problem, tiling.block, spec.head_dim),
            sequence_map(v, problem, tiling.block, spec.value_dim),
            output_map(out, problem, spec.value_dim),
            Strided.of(out),
            out.shape[3],
            Strided.of(lse),
            problem,
            schedule,
        )
        launch_specialised(kernel, schedule.blocks, tiling.groups, stream)

    @device
    def fmha_forward(
        self,
        q_map: MapArgument,
        k_map: MapArgument,
        v_map: MapArgument,
        out_map: MapArgument,
        out: Strided,
        out_width: Int32,
        lse: Strided,
        problem: Problem,
        schedule: Schedule,
    ) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        warps = 4 * tiling.groups
        q_tile = arena.tiles(tiling.rows, spec.head_dim, tiling.row_stages)
        k_tile = arena.tiles(tiling.block, spec.head_dim, tiling.stages)
        v_tile = arena.tiles(tiling.block, spec.value_dim, tiling.stages)
        q = Stream(arena, q_map, q_tile, tiling.row_stages, warps, is_query_side=True)
        k = Stream(arena, k_map, k_tile, tiling.stages, warps, is_query_side=False)
        v = Stream(arena, v_map, v_tile, tiling.stages, warps, is_query_side=False)
        queue = WorkQueue(arena, Work, readers=warps + 2, slots=4)
        storer = Storer(arena, warps, schedule.rows.packed, knobs=tiling.knobs)

        def consume(warp: Value) -> None:
            results = _Results(spec, problem, storer, warp, Output(out_map, out, out_width), lse)
            _Consumer(spec, problem, schedule, queue, (q, k, v), results, warp).run()
            tma.wait_sources_read()

        run_roles(producer_roles(schedule, tiling, queue, [q], [k, v]), consume, tiling.groups)


class _Results:
    """Writes a finished tile."""

    def __init__(
        self,
        spec: AttentionForward,
        problem: Problem,
        storer: Storer,
        warp: Value,
        out: Output,
        lse: Strided,
    ) -> None:
        self.spec, self.problem, self.storer, self.warp = spec, problem, storer, warp
        self.out, self.lse = out, lse

    def write(self, work: Work, output: list[Value], normalisers: list[tuple[Value, Value]]) -> None:
        factors, lses = Registers(2, Float32(0)), Registers(2, Float32(0))

        def keep(rows: list[tuple[Value, Value]]) -> None:
            factors.set([row[0] for row in rows])
            lses.set([row[1] for row in rows])

        keep(normalisers)
        with when((self.problem.sinks != 0) & (work.sequence >= 0)):
            sink = ptx.load("global", self.problem.sinks + Int64(work.head) * 4, Float32)[0]
            keep([add_sink(*row, sink) for row in normalisers])
        scales = [f * self.problem.keep_scale if self.spec.dropout else f for f in factors.get()]
        words = ptx.pack([x * scales[row_of(i)] for i, x in enumerate(output)], self.spec.dtype)
        self.storer.write(work, self.warp, [(self.out, words)])
        for row, lse in zip(work.thread_rows(self.warp), lses.get(), strict=True):
            address = self.lse.at(work.batch, work.head) + Int64(work.row_origin + row) * 4
            ptx.store("global", address, [lse], (row < work.rows) & (ptx.lane_index() & 3 == 0))


class _Consumer:
    def __init__(
        self,
        spec: AttentionForward,
        problem: Problem,
        schedule: Schedule,
        queue: WorkQueue[Work],
        streams: tuple[Stream, Stream, Stream],
        results: _Results,
        warp: Value,
    ) -> None:
        self.spec, self.tiling, self.problem, self.schedule = spec, spec.tiling, problem, schedule
        self.queue, self.results, self.warp = queue, results, warp
        self.q, self.k, self.v = streams
        self.q_cursor, self.k_cursor, self.v_cursor = (Cursor(stream.ring) for stream in streams)
        self.opened, self.finished = Cursor(queue.ring), Cursor(queue.ring)
        self.turns = Turns(warp >> 2, self.tiling.groups, self.tiling.take_turns)
        self.scores = wgmma.accumulator(self.tiling.block)
        self.output = wgmma.accumulator(spec.value_dim)
        self.weights = Registers(self.tiling.block // 4, Int32(0))
        self.softmax = OnlineSoftmax(Units(spec, problem))
        self.slot, self.blocks, self.column, self.column_step = (Var(Int32(0)) for _ in range(4))
        self.unmasked = Registers(2, Int32(0))

    def run(self) -> None:
        self.open_tile()
        self.step(opens=True, closes=False)
        with repeat_while(lambda: self.blocks.get() > 0):
            for _ in loop(1, self.blocks.get()):
                self.step(opens=False, closes=False)
            if self.tiling.row_stages > 1:
                self.q_cursor.release()
            self.open_tile()
            self.step(opens=True, closes=True)

    def open_tile(self) -> None:
        """Take the next tile. After the last one, a step runs on stale data, to no effect."""
        self.slot.set(self.opened.wait_full())
        self.opened.advance()
        work = self.queue.read(self.slot.get())
        self.blocks.set(ptx.uniform(work.blocks))
        self.column.set(ptx.uniform(work.first_column))
        self.column_step.set(ptx.uniform(work.column_step))
        starts = self.schedule.band.unmasked_starts(work, self.warp, self.tiling.block)
        self.unmasked.set(list(map(ptx.uniform, starts)))
        with when(self.blocks.get() > 0):
            self.q_cursor.wait_full()
            self.k_cursor.wait_full()

    def step(self, *, opens: bool, closes: bool) -> None:
        """One block of keys. It `opens` a tile, and `closes` the previous one if there is one."""
        has_previous = closes or not opens
        work = self.queue.read(self.slot.get())
        block = Block(work, self.warp, self.column.get(), self.tiling.block, work.head, False)
        change = ScoreChange(self.spec, self.problem, block)
        dropout = Dropout(self.problem, self.schedule.heads, block) if self.spec.dropout else None
        if not opens:
            self.k_cursor.wait_full()
        self.turns.wait()
        self.start_scores()
        if has_previous:
            values = by_columns(self.v.tile.stage(self.v_cursor.wait_full()))
            wgmma.start_product(self.output, self.weights, values, self.spec.dtype, accumulate=True)
        self.turns.hand_over()

        wgmma.finish(self.scores, pending=int(has_previous))
        self.k_cursor.release()
        if self.tiling.row_stages == 1:
            with when(block.start == work.first_column + (work.blocks - 1) * work.column_step):
                self.q_cursor.release()
        self.scores.set(change.apply(change.cap(self.scores.get())))
        self.mask_edge(block.start)
        previous_rows = self.softmax.state()
        (self.softmax.restart if opens else self.softmax.observe)(self.scores.get())

        if has_previous:
            wgmma.finish(self.output, self.weights)
            self.v_cursor.release()
        if not opens:
            self.softmax.rescale(self.output)
        weights = self.softmax.weights(self.scores.get())
        if dropout:
            weights = [select(kept, w, 0.0) for kept, w in zip(dropout.kept(), weights, strict=True)]
        self.weights.set(ptx.pack(weights, self.spec.dtype))
        if closes:
            self.close_tile(previous_rows)
        self.column.add(self.column_step.get())

    def start_scores(self) -> None:
        tile = self.q.tile.stage(self.q_cursor.stage).from_row(64 * (self.warp >> 2))
        keys = by_rows(self.k.tile.stage(self.k_cursor.stage))
        wgmma.start_product(self.scores, by_rows(tile), keys, self.spec.dtype, accumulate=False)

    def mask_edge(self, start: Value) -> None:
        first, last = self.unmasked.get()
        with when((start < first) | (start > last)):
            work, scores = self.queue.read(self.slot.get()), self.scores.get()
            self.scores.set(self.schedule.band.hide(scores, work, self.warp, start, float("-inf")))

    def close_tile(self, rows: list[tuple[Value, Value]]) -> None:
        normalisers = [self.softmax.normaliser(row) for row in rows]
        self.results.write(self.queue.read(self.finished.stage), self.output.get(), normalisers)
        self.finished.release()
        self.output.fill(0.0)
