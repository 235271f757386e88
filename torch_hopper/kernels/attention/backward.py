"""The attention backward kernel, in every form that `AttentionBackward.gradients` names.

                   gradient of q alone       gradients of k, v, and perhaps q
    rows (kept)    Q, dO                     K, V
    columns        K, V                      Q, dO, for each query head of the K/V head
    each block     S = Q K^T, dP = dO V^T    S^T = K Q^T, dP^T = V dO^T
                   dQ += dS K                dV += P^T dO, dK += dS^T Q; dQ copy += dS K

    warp 0         plans tiles; loads the rows  --work queue-->  every other warp
    warps 1, 2     stream the columns           --rings------->  consumers
    warp 3         in "qkv", adds the consumers' parts of dQ to its copy
    warpgroups 1+  64 rows each; P and dS feed the last products from registers

Only in "qkv" does the order of a sum vary, so every other form is deterministic.
"""

from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from ...specs.attention import AttentionBackward, Problem
from ..common import ptx, tma
from ..common.control import Value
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
from ..common.queue import WorkQueue
from ..common.shared import Arena
from ..common.tma import MapArgument
from .backward_steps import BackwardSteps
from .delta import DeltaTensors, delta_arguments
from .loading import Statistic, Stream, producer_roles, sequence_map
from .query_gradient import QueryGradient, QueryGradientMemory
from .schedule import Schedule
from .statistics import FoldedStatistics, LoadedStatistics
from .storing import Output, Storer, output_map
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
        dtypes = {
            "q": "float32" if spec.transposed else spec.dtype,
            "k": spec.dtype,
            "v": spec.dtype,
        }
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
        heads = outputs[-1].shape[2]
        # Out of step, each block would stream its query heads and their dQ from memory.
        needs_pairs = spec.gradients == "qkv" and q.shape[2] > heads
        schedule = Schedule.create(problem, q, k, heads, self.tiling, spec.transposed, needs_pairs)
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
        tensors: DeltaTensors,
        outputs: tuple,
        members: Int32,
        problem: Problem,
        schedule: Schedule,
    ) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        warps = 4 * tiling.groups
        query_stages, key_stages = (tiling.row_stages, tiling.stages)[
            :: -1 if spec.transposed else 1
        ]
        needs_values = spec.gradients != "v"
        # memcheck takes the folded statistics for dense operands, so they must not come last.
        q_tile = arena.last_tiles(self.queries, spec.head_dim, query_stages)
        grad_out_tile = arena.tiles(self.queries, spec.value_dim, query_stages)
        one_pass = spec.gradients == "qkv"
        k_stages = 2 if one_pass else key_stages  # dQ needs K one step into the next tile
        k_tile = arena.tiles(self.keys, spec.head_dim, k_stages)
        v_tile = arena.tiles(self.keys, spec.value_dim, key_stages * needs_values)
        memory = QueryGradientMemory(arena, spec) if one_pass else None
        statistics: Any = tensors
        lse = delta = None
        if spec.transposed:
            statistics = (FoldedStatistics if spec.folds_statistics else LoadedStatistics)(
                arena, spec, problem
            )
            lse = Statistic(tensors.lse, partial(statistics.write, 0))
            delta = Statistic(tensors.delta, partial(statistics.write, 1)) if needs_values else None
        query_side = [
            Stream(arena, q_map, q_tile, query_stages, warps, True, lse),
            Stream(arena, grad_out_map, grad_out_tile, query_stages, warps, True, delta),
        ]
        key_side = [Stream(arena, k_map, k_tile, k_stages, 1 if one_pass else warps, False)]
        if needs_values:
            key_side.append(Stream(arena, v_map, v_tile, key_stages, warps, False))
        rows, columns = (query_side, key_side)[:: -1 if spec.transposed else 1]
        queue = WorkQueue(
            arena,
            Work,
            readers=warps + 2 + one_pass,
            slots=4 if one_pass or arena.free > 4096 else 2,
        )
        panels = PanelWriter(memory.outgoing, memory.part_bytes) if memory else None
        storer = Storer(arena, warps, schedule.rows.packed, tiling.stages_output, panels)
        maps = dict(zip(self.stored, (first_map, second_map), strict=True))
        members = members if spec.transposed else 1
        targets = dict(zip(spec.gradients, outputs, strict=True))

        def consume(warp: Value) -> None:
            fused = QueryGradient(memory, spec.dtype, k_tile, warp) if memory else None
            steps = BackwardSteps(
                spec, problem, schedule, (rows, columns), statistics, fused, members, warp
            )
            with queue.each() as slot:
                results = [
                    (Output(maps[x], *targets[x]), words)
                    for x, words in steps.sum_tile(queue, slot)
                ]
                if fused:
                    fused.wait_outbox_free()
                storer.write(queue.read(slot), warp, results)
            if fused:
                fused.flush()
            tma.wait_sources_read()

        producers = producer_roles(
            schedule, tiling, queue, rows, [[stream] for stream in columns], members
        )
        if memory:
            arguments = queue, key_side[0], targets["q"][0], members, schedule.rows.packed
            producers.append(lambda: memory.add_to_copy(*arguments))
        run_roles(producers, consume, tiling.groups)
