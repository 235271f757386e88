"""The attention backward kernel, in every form that `AttentionBackward.gradients` names.

                   gradient of q alone       gradients of k, v, and perhaps q
    rows (kept)    Q, dO                     K, V
    columns        K, V                      Q, dO, for each query head of the K/V head
    each block     S = Q K^T, dP = dO V^T    S^T = K Q^T, dP^T = V dO^T
                   dQ += dS K                dV += P^T dO, dK += dS^T Q; dQ copy += dS K

    warp 0         plans tiles; loads the rows  --work queue-->  every other warp
    warps 1, 2     stream the columns           --rings------->  consumers
    warpgroups 1+  64 rows each; P and dS feed the last products from registers

The log-sum-exp travels with Q, and delta with dO. The rows' gradients are summed in registers in a
fixed order, so every form but "qkv" is deterministic.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import AttentionBackward, Problem
from ..common import ptx, tma, wgmma
from ..common.control import Value, either, loop, select, when
from ..common.epilogue import PanelWriter
from ..common.launch import (
    Strided,
    device,
    host,
    launch_specialised,
    run_roles,
    scalar_arguments,
    tensor_argument,
)
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Turns
from ..common.tma import MapArgument
from ..common.wgmma import Operand, Registers, by_columns, by_rows, column_of, row_of
from .delta import DeltaTensors, delta_arguments
from .dropout import Dropout
from .loading import Statistic, Stream, producer_roles, sequence_map
from .query_gradient import QueryGradient, QueryGradientMemory
from .schedule import Schedule
from .scores import Block, ScoreChange, Units
from .storing import Output, Storer, output_map
from ..common.queue import WorkQueue
from .work import Work


class Backward:
    def __init__(self, spec: AttentionBackward) -> None:
        self.spec, self.tiling = spec, spec.tiling
        sizes = self.tiling.rows, self.tiling.block
        self.queries, self.keys = sizes[:: -1 if spec.transposed else 1]
        self.widths = {"q": spec.head_dim, "k": spec.head_dim, "v": spec.value_dim}
        self.stored = (2 * spec.gradients)[-2:]

    def arguments(self) -> tuple:
        spec = self.spec
        inputs = [tensor_argument(spec.dtype, 4) for _ in "qkv"]
        dtypes = {"q": "float32" if spec.transposed else spec.dtype, "k": spec.dtype, "v": spec.dtype}
        outputs = [tensor_argument(dtypes[x], 4) if x in spec.gradients else None for x in "qkv"]
        return *inputs, *delta_arguments(spec.dtype), *outputs, scalar_arguments(Problem)

    @host
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        grad_out: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        delta: cute.Tensor,
        grad_lse: Int64,
        grad_q: cute.Tensor | None,
        grad_k: cute.Tensor | None,
        grad_v: cute.Tensor | None,
        problem: tuple,
        stream: Any,
    ) -> None:
        """dK and dV may have more heads than K and V: each then sums fewer query heads."""
        spec, problem = self.spec, Problem(*problem)
        gradients = {"q": grad_q, "k": grad_k, "v": grad_v}
        outputs = [tensor for tensor in (grad_q, grad_k, grad_v) if tensor is not None]
        schedule = Schedule.create(problem, q, k, outputs[-1].shape[2], self.tiling, spec.transposed)
        kernel = self.fmha_backward(
            sequence_map(q, problem, self.queries, spec.head_dim),
            sequence_map(k, problem, self.keys, spec.head_dim),
            sequence_map(v, problem, self.keys, spec.value_dim),
            sequence_map(grad_out, problem, self.queries, spec.value_dim),
            # Where a form has one output, both descriptors are its.
            *(output_map(gradients[name], problem, self.widths[name]) for name in self.stored),
            DeltaTensors.of((grad_out, out, lse, delta), grad_lse),
            tuple((Strided.of(tensor), tensor.shape[3]) for tensor in outputs),
            ptx.unsigned_divmod(q.shape[2], schedule.heads)[0],
            problem,
            schedule,
        )
        launch_specialised(kernel, schedule.blocks, self.tiling.groups, stream)

    @device
    def fmha_backward(
        self,
        q_map: MapArgument,
        k_map: MapArgument,
        v_map: MapArgument,
        grad_out_map: MapArgument,
        first_map: MapArgument,
        second_map: MapArgument,
        statistics: DeltaTensors,
        outputs: tuple,
        members: Int32,
        problem: Problem,
        schedule: Schedule,
    ) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        warps, units = 4 * tiling.groups, Units(spec, problem)
        query_stages, key_stages = (tiling.row_stages, tiling.stages)[:: -1 if spec.transposed else 1]
        needs_values = spec.gradients != "v"
        q_tile = arena.tiles(self.queries, spec.head_dim, query_stages)
        grad_out_tile = arena.tiles(self.queries, spec.value_dim, query_stages)
        one_pass = spec.gradients == "qkv"
        k_stages = 2 if one_pass else key_stages  # dQ needs K one step into the next tile
        k_tile = arena.tiles(self.keys, spec.head_dim, k_stages)
        v_tile = arena.tiles(self.keys, spec.value_dim, key_stages * needs_values)
        memory = QueryGradientMemory(arena, spec) if one_pass else None
        lse = Statistic(statistics.lse, units.from_lse) if spec.transposed else None
        delta = Statistic(statistics.delta, lambda x: x) if "k" in spec.gradients else None
        query_side = [
            Stream(arena, q_map, q_tile, query_stages, warps, True, lse),
            Stream(arena, grad_out_map, grad_out_tile, query_stages, warps, True, delta),
        ]
        key_side = [Stream(arena, k_map, k_tile, k_stages, 1 if one_pass else warps, False)]
        if needs_values:
            key_side.append(Stream(arena, v_map, v_tile, key_stages, warps, False))
        rows, columns = (query_side, key_side)[:: -1 if spec.transposed else 1]
        queue = WorkQueue(arena, Work, readers=warps + 2 + one_pass, slots=4 if one_pass or arena.free > 4096 else 2)
        panels = memory and PanelWriter(memory.outgoing, memory.part_bytes)
        storer = Storer(arena, warps, schedule.rows.packed, panels, tiling.knobs)
        maps = dict(zip(self.stored, (first_map, second_map), strict=True))
        members = members if spec.transposed else 1
        targets = dict(zip(spec.gradients, outputs, strict=True))

        def consume(warp: Value) -> None:
            fused = memory and QueryGradient(memory, spec.dtype, k_tile, warp)
            consumer = _Consumer(spec, problem, schedule, rows, columns, fused, members, warp)
            with queue.each() as slot:
                consumer.sum_tile(queue, slot, statistics)
                results = [(Output(maps[x], *targets[x]), words) for x, words in consumer.results()]
                if fused:
                    fused.wait_outbox_free()
                storer.write(queue.read(slot), warp, results)
            if fused:
                fused.flush()
            tma.wait_sources_read()

        def prefetch_out(work: Work) -> None:
            for first in range(0, tiling.rows, 32):
                row = work.row + ptx.lane_index() + first
                with when(row < work.rows):
                    address = statistics.out.at(work.batch, work.row_origin + row, work.head)
                    tma.prefetch_bytes(address, 2 * statistics.width)
                    address = statistics.lse.at(work.batch, work.head) + Int64(work.row_origin + row) * 4
                    ptx.instruction("prefetch.global.L2 [$0];", address)

        ahead = None if spec.transposed else prefetch_out
        producers = producer_roles(schedule, tiling, queue, rows, columns, members, ahead)
        if memory:
            arguments = queue, key_side[0], targets["q"][0], members, schedule.rows.packed
            producers.append(lambda: memory.add_to_copy(*arguments))
        run_roles(producers, consume, tiling.groups)


class _Consumer:
    """Index 0 of `rows` and `columns` is the side's factor of S, and index 1 its factor of dP."""

    def __init__(
        self,
        spec: AttentionBackward,
        problem: Problem,
        schedule: Schedule,
        rows: list[Stream],
        columns: list[Stream],
        query_gradient: QueryGradient | None,
        members: Value,
        warp: Value,
    ) -> None:
        self.spec, self.tiling, self.problem, self.schedule = spec, spec.tiling, problem, schedule
        self.rows, self.columns, self.query_gradient = rows, columns, query_gradient
        self.members, self.warp = members, warp
        self.row_cursors = [Cursor(stream.ring) for stream in rows]
        self.column_cursors = [Cursor(stream.ring) for stream in columns]
        self.turns = Turns(warp >> 2, self.tiling.groups, self.tiling.take_turns)
        self.scores = wgmma.accumulator(self.tiling.block)
        self.weight_gradients = wgmma.accumulator(self.tiling.block)
        self.packed_weights = Registers(self.tiling.block // 4, Int32(0))
        self.packed_gradients = Registers(self.tiling.block // 4, Int32(0))
        # dK or dQ, which is made of dS; and dV, which is made of P.
        self.gradient = wgmma.accumulator(spec.head_dim) if spec.gradients != "v" else None
        self.value_gradient = wgmma.accumulator(spec.value_dim) if "v" in spec.gradients else None
        self.sums = [total for total in (self.gradient, self.value_gradient) if total]

    def sum_tile(self, queue: WorkQueue[Work], slot: Value, statistics: DeltaTensors) -> None:
        work, width = queue.read(slot), self.tiling.block
        if not self.spec.transposed:
            self.compute_row_statistics(work, statistics)
        unmasked = list(map(ptx.uniform, self.schedule.band.unmasked_starts(work, self.warp, width)))
        for total in self.sums:
            total.fill(0.0)
        for cursor in self.row_cursors:
            cursor.wait_full()
        order = Work(*map(ptx.uniform, work[:4]))
        first_head = ptx.uniform(work.head) * self.members
        for index in loop(0, order.blocks):
            start = order.column(index)
            is_edge = (start < unmasked[0]) | (start > unmasked[1])
            for member in loop(0, self.members):
                self.step(
                    lambda: Block(queue.read(slot), self.warp, start, width, first_head + member, self.spec.transposed),  # noqa: B023
                    is_edge,
                    (index == order.blocks - 1) & (member == self.members - 1),
                )
        for cursor in self.row_cursors:
            cursor.advance()

    def compute_row_statistics(self, work: Work, tensors: DeltaTensors) -> None:
        """The kernel for dQ runs first, and leaves delta for the others."""
        spec, place = self.spec, (work.batch, work.head)
        started = [
            tensors.start(spec.dtype, spec.value_dim, *place, work.row_origin + row, row < work.rows)
            for row in work.thread_rows(self.warp)
        ]
        lses, deltas = zip(*(finish() for finish in started), strict=True)
        self.row_statistics = list(map(Units(spec, self.problem).from_lse, lses)), list(deltas)

    def statistic(self, index: int) -> list[Value]:
        """The softmax reference (0) or delta (1) of each of this thread's scores."""
        indices = range(len(self.scores))
        if not self.spec.transposed:
            return [self.row_statistics[index][row_of(i)] for i in indices]
        if "no_stats" in self.tiling.knobs:
            return [self.problem.keep_scale for i in indices]
        address = self.columns[index].statistics(self.column_cursors[index].stage)
        address += 8 * (ptx.lane_index() & 3)
        pairs = [ptx.load("shared", address, Float32, 2, offset=4 * column_of(i)) for i in indices[::4]]
        return [pairs[i >> 2][i & 1] for i in indices]

    def step(self, current_block: Any, is_edge: Value, is_last: Value) -> None:
        spec, dtype, knobs = self.spec, self.spec.dtype, self.tiling.knobs
        block, fused = current_block(), self.query_gradient
        change = ScoreChange(spec, self.problem, block)
        dropout = Dropout(self.problem, self.schedule.heads * self.members, block) if spec.dropout else None
        rows = [s.tile.stage(c.stage).from_row(64 * (self.warp >> 2)) for s, c in zip(self.rows, self.row_cursors, strict=True)]
        tiles = [s.tile.stage(c.stage) for s, c in zip(self.columns, self.column_cursors, strict=True)]
        for cursor in self.column_cursors:
            cursor.wait_full()
        references = self.statistic(0) if "early_stats" in knobs else None
        self.turns.wait()
        for result, left, right in zip((self.scores, self.weight_gradients), rows, tiles, strict=False):
            wgmma.start_product(result, by_rows(left), by_rows(right), dtype, accumulate=False)
        self.turns.hand_over()

        wgmma.finish(self.scores, pending=len(self.rows) - 1)
        either(
            is_edge,
            lambda: self.compute_weights(change, dropout, current_block(), references),
            lambda: self.compute_weights(change, dropout, None, references),
        )
        early = bool(self.value_gradient) and "early_dv" in knobs

        def start_values() -> None:
            wgmma.start_product(self.value_gradient, self.packed_weights, by_columns(tiles[1]), dtype, accumulate=True)

        if early:
            start_values()
        if self.gradient:
            deltas = self.statistic(1) if "early_delta" in knobs else None
            wgmma.finish(self.weight_gradients, pending=int(early))
            if not spec.transposed:
                self.column_cursors[1].release()
            self.compute_score_gradients(deltas or self.statistic(1))
        for cursor in self.row_cursors[1 if fused else 0 :]:
            cursor.empty.arrive(is_last)

        if fused:
            fused.wait()
            if "early_share" in knobs:
                fused.share(self.packed_gradients.get())
        if "one_turn" not in knobs:
            self.turns.wait()
        if fused:
            fused.start()
        if self.value_gradient and not early:
            start_values()
        if self.gradient:
            wgmma.start_product(self.gradient, self.packed_gradients, by_columns(tiles[0]), dtype, accumulate=True)
        if "one_turn" not in knobs:
            self.turns.hand_over()
        if fused:
            if "early_share" not in knobs:
                fused.share(self.packed_gradients.get())
            fused.finish(pending=1 if early else 2)
            fused.key_stage.set(self.row_cursors[0].stage)
        wgmma.finish(*self.sums)
        for cursor in self.column_cursors[: 2 if spec.transposed else 1]:
            cursor.release()

    def compute_weights(self, change: ScoreChange, dropout: Dropout | None, edge: Block | None, references: Any) -> None:
        """Pack P, and leave in `scores` what dP - delta is multiplied by, negated where dropped."""
        units = Units(self.spec, self.problem)
        capped = change.cap(self.scores.get())
        weights = list(map(units.weight, change.apply(capped), references or self.statistic(0)))
        if edge:
            weights = self.schedule.band.hide(weights, edge.work, self.warp, edge.start, 0.0)
        factors = weights
        if self.spec.softcap:
            factors = [w * ptx.fma(t, -t, 1.0) for w, t in zip(weights, capped, strict=True)]
        if dropout:
            pairs = [(select(kept, w, 0.0), select(kept, f, -f)) for kept, w, f in zip(dropout.kept(), weights, factors, strict=True)]
            weights, factors = map(list, zip(*pairs, strict=True))
        if self.value_gradient and (self.spec.softcap or dropout or not self.gradient or "early_dv" in self.tiling.knobs):
            self.packed_weights.set(ptx.pack(weights, self.spec.dtype))
        self.scores.set(factors)

    def compute_score_gradients(self, deltas: list[Value]) -> None:
        terms = zip(self.scores.get(), self.weight_gradients.get(), deltas, strict=True)
        if self.spec.dropout:
            scale = self.problem.keep_scale
            gradients = [ptx.fabs(f) * ptx.fma(dp, select(f > 0, scale, 0.0), -d) for f, dp, d in terms]
        else:
            gradients = [factor * (dp - delta) for factor, dp, delta in terms]
        if self.value_gradient and not (self.spec.softcap or self.spec.dropout or "early_dv" in self.tiling.knobs):
            self.packed_weights.set(ptx.pack(self.scores.get(), self.spec.dtype))
            self.packed_weights.pin()
        self.packed_gradients.set(ptx.pack(gradients, self.spec.dtype))
        self.packed_gradients.pin()

    def results(self) -> list[tuple[str, list[Value]]]:
        """The finished tile's gradients, by name, scaled and packed."""
        problem, scaled = self.problem, {}
        if self.gradient:
            name = "k" if self.spec.transposed else "q"
            scaled[name] = [value * problem.scale for value in self.gradient.get()]
        if self.value_gradient:
            values = self.value_gradient.get()
            scaled["v"] = [value * problem.keep_scale for value in values] if self.spec.dropout else values
        return [(name, ptx.pack(values, self.spec.dtype)) for name, values in scaled.items()]
