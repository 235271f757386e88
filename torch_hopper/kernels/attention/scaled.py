"""The attention forward kernel for e4m3 inputs, which arrive as tensors of 16-bit pairs.

warp 0         plans tiles; loads Q
warp 1         streams K and V
warps 2, 3     transpose V, as 8-bit products only take operands that are dense in their sum
warpgroups 1+  as in `forward.py`, with P rounded to e4m3
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import Problem, ScaledAttentionForward
from ..common import ptx
from ..common.control import Value, Var, loop, select, when
from ..common.launch import (
    Strided,
    device,
    host,
    launch_specialised,
    run_roles,
    scalar_arguments,
    tensor_argument,
)
from ..common.queue import WorkQueue
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, fence_async_proxy
from ..common.tma import MapArgument
from ..common.wgmma import Operand, by_rows, column_of
from .forward_steps import ForwardSteps, Results
from .loading import Stream, producer_roles, sequence_map
from .schedule import Schedule
from .storing import Output, Storer
from .work import Work

_E4M3 = "float8_e4m3fn"
_TRANSPOSERS = 2


def _scale(scale: tuple, work: Work) -> Value:
    """From its address, which may be 0, and its strides over batches and K/V heads."""
    address = scale[0] + Int64(work.batch * scale[1] + work.kv_head * scale[2]) * 4
    return ptx.load_over("global", address, [Float32(1)], scale[0] != 0)[0]


class Scaled:
    def __init__(self, spec: ScaledAttentionForward) -> None:
        self.spec, self.tiling = spec, spec.tiling

    def arguments(self) -> tuple:
        tensors = [tensor_argument("float16", 4) for _ in ("q", "k", "v", "out")]
        scales = tuple((Int64(0), Int32(0), Int32(0)) for _ in tensors)
        return (
            *tensors,
            tensor_argument("float32", 3, alignment=4),
            scalar_arguments(Problem),
            scales,
        )

    @host
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        problem: tuple,
        scales: tuple,
        stream: Any,
    ) -> None:
        tiling, problem, pairs = self.tiling, Problem(*problem), self.spec.head_dim // 2
        schedule = Schedule.create(problem, q, k, q.shape[2], tiling, transposed=False)
        maps = (
            sequence_map(t, problem, rows, pairs)
            for t, rows in ((q, tiling.rows), (k, tiling.block), (v, tiling.block))
        )
        kernel = self.scaled_fmha(
            *maps, Strided.of(out), out.shape[3], Strided.of(lse), problem, schedule, scales
        )
        launch_specialised(kernel, schedule.blocks, tiling.groups, stream)

    @device
    def scaled_fmha(
        self,
        q_map: MapArgument,
        k_map: MapArgument,
        v_map: MapArgument,
        out: Strided,
        out_width: Int32,
        lse: Strided,
        problem: Problem,
        schedule: Schedule,
        scales: tuple,
    ) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        warps, pairs, stages = 4 * tiling.groups, spec.head_dim // 2, tiling.stages
        q_tile = arena.tiles(tiling.rows, pairs, tiling.row_stages)
        k_tile, v_tile = (arena.tiles(tiling.block, pairs, stages) for _ in "kv")
        transposed_tile = arena.tiles(spec.head_dim, tiling.block // 2, stages)
        q = Stream(arena, q_map, q_tile, tiling.row_stages, warps, is_query_side=True)
        k = Stream(arena, k_map, k_tile, stages, warps, is_query_side=False)
        v = Stream(arena, v_map, v_tile, stages, _TRANSPOSERS, is_query_side=False)
        transposed = Stream(
            arena, None, transposed_tile, stages, warps, False, writers=_TRANSPOSERS
        )
        queue = WorkQueue(arena, Work, readers=warps + 1 + _TRANSPOSERS, slots=4)
        storer = Storer(arena, warps, False, staged=False)

        def transpose(part: int) -> None:
            source, target = Cursor(v.ring), Cursor(transposed.ring)
            with queue.each() as slot:
                for _ in loop(0, queue.read(slot).blocks):
                    _transpose(
                        v.tile.stage(source.wait_full()),
                        transposed.tile.stage(target.wait_empty()),
                        part,
                    )
                    fence_async_proxy()
                    ptx.sync_warp()
                    source.release()
                    target.full.arrive()
                    target.advance()

        def consume(warp: Value) -> None:
            results = _ScaledResults(spec, problem, storer, warp, Output(None, out, out_width), lse)
            steps = _ScaledSteps(
                spec,
                problem,
                schedule.band,
                schedule.heads,
                queue,
                (q, k, transposed),
                results,
                warp,
            )
            steps.scales, results.scales, steps.scale = scales, scales, Var(Float32(1))
            steps.run()

        producers = producer_roles(schedule, tiling, queue, [q], [[k, v]])
        producers += [lambda: transpose(0), lambda: transpose(1)]
        run_roles(producers, consume, tiling.groups, busy_producers=tiling.groups == 2)


def _transpose(source: Tile, target: Tile, part: int) -> None:
    """In pieces of 32 keys by 16 columns.

    Keys end up in the order in which a thread holds its weights: positions 4q to 4q + 3 of each 16
    are keys 2q, 2q + 1, 2q + 8 and 2q + 9.
    """
    lane = ptx.lane_index()
    # Half of the lanes swap even and odd columns, which avoids bank conflicts.
    swaps = (lane >> 4) * 0x1111
    selectors = 0x6420 + swaps, 0x7531 - swaps
    target_row = 2 * (lane & 7) + (((lane >> 3) ^ (lane >> 2)) & 1)
    half = source.columns // _TRANSPOSERS
    for column in range(part * half, (part + 1) * half, 8):
        firsts = range(0, source.rows, 32)
        text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
        loaded = [
            ptx.instruction(
                text, source.from_row(first).lane_address(lane, column), outputs=[Int32] * 4
            )
            for first in firsts
        ]
        for first, words in zip(firsts, loaded, strict=True):
            words = [
                ptx.compute("prmt.b32", Int32, *words[i : i + 2], selector)
                for i in (0, 2)
                for selector in selectors
            ]
            address = target.from_row(2 * column).lane_address(target_row, first // 2, lane & 16)
            ptx.instruction(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", address, *words
            )


class _ScaledSteps(ForwardSteps):
    scales: tuple
    scale: Var
    """Of the open tile's scores."""

    def open_tile(self) -> None:
        super().open_tile()
        work = self.queue.read(self.slot.get())
        self.scale.set(
            self.problem.scale * _scale(self.scales[0], work) * _scale(self.scales[1], work)
        )
        first, last = self.unmasked.get()
        self.unmasked.set([first, ptx.uniform(select(self.scale.get() < 0, -1, last))])

    def tile_problem(self) -> Problem:
        return self.problem._replace(scale=ptx.fmax(ptx.fabs(self.scale.get()), 1e-30))

    def edge_scores(self) -> list[Value]:
        """A negative scale makes every block an edge, where its sign goes into the scores."""
        with when(self.scale.get() < 0):
            self.scores.set([-score for score in self.scores.get()])
        return self.scores.get()

    def values(self, stage: Value) -> Operand:
        return by_rows(self.v.tile.stage(stage))

    def packed(self, weights: list[Value]) -> list[Value]:
        ordered = [
            weights[first + row + i]
            for first in range(0, len(weights), 8)
            for row in (0, 2)
            for i in (0, 1, 4, 5)
        ]
        return ptx.pack(ordered, _E4M3)


class _ScaledResults(Results):
    scales: tuple

    def output_scale(self, work: Work) -> Value:
        return _scale(self.scales[2], work) * ptx.reciprocal(_scale(self.scales[3], work))

    def store(self, work: Work, values: list[Value]) -> None:
        if self.spec.out_dtype != _E4M3:
            return super().store(work, values)
        targets, quarter = work.targets(self.out.memory, self.warp), ptx.lane_index() & 3
        for index in range(0, len(values), 2):
            (address, exists), column = targets[index >> 1 & 1], column_of(index)
            word = ptx.pack(values[index : index + 2] * 2, _E4M3)[0]
            guard = exists & (column < 2 * self.out.width)
            ptx.instruction(
                f"@$2 st.global.b16 [$0+{column}], $1;", address + Int64(2 * quarter), word, guard
            )
        return None
