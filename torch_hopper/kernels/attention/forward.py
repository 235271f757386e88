"""The attention forward kernel.

    warp 0         plans tiles; loads Q  --work queue-->  every other warp
    warps 1, 2     stream K and V        --rings------->  consumers
    warpgroups 1+  64 queries each: S = Q K^T, P = softmax(S), O += P V

Shared memory holds the rings of Q, K and V; O goes out from registers.

A step starts the next S and the previous P V together. Warpgroups start their steps in turns, so
one's softmax hides behind another's products. The steps run on across tiles: a tile's last P V
shares its step with the next tile's first S.
"""

from typing import Any

from cutlass import Int32, cute

from ...specs.attention import AttentionForward, Problem
from ..common import tma
from ..common.control import Value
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
from ..common.shared import Arena
from ..common.tma import MapArgument
from .forward_steps import ForwardSteps, Results
from .loading import Stream, producer_roles, sequence_map
from .schedule import Schedule
from .storing import Output, Storer, output_map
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
        storer = Storer(arena, warps, schedule.rows.packed, tiling.stages_output)

        def consume(warp: Value) -> None:
            results = Results(spec, problem, storer, warp, Output(out_map, out, out_width), lse)
            ForwardSteps(
                spec, problem, schedule.band, schedule.heads, queue, (q, k, v), results, warp
            ).run()
            tma.wait_sources_read()

        run_roles(producer_roles(schedule, tiling, queue, [q], [[k], [v]]), consume, tiling.groups)
