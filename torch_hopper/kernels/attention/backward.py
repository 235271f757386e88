"""The attention backward kernel, in every form that `AttentionBackward.gradients` names.

It follows FlashAttention-2 (Dao, arXiv:2307.08691), with the warp roles of FlashAttention-3.

                   gradient of q alone       gradients of k, v, and perhaps q
    rows (kept)    Q, dO                     K, V
    columns        K, V                      Q, dO, for each query head of the K/V head
    each block     S = Q K^T, dP = dO V^T    S^T = K Q^T, dP^T = V dO^T
                   dQ += dS K                dV += P^T dO, dK += dS^T Q; dQ copy += dS K

    warp 0         schedules tiles; loads the rows  --work queue-->  every other warp
    warps 1, 2     stream the columns               --pipelines--->  consumers
    warp 3         in "qkv", adds the consumers' parts of dQ to its copy; or streams a bias
    warpgroups 1+  64 rows each; P and dS feed the last MMAs from registers

Shared memory holds the stages of Q, K, V and dO, the queries' statistics, and in "qkv" also dS and
the outgoing parts of dQ. Heads wider than 256 have the main loop of `wide_steps.py`.

Only in "qkv" does the order of a sum vary, so every other form is deterministic.
"""

from ...specs.attention.kernels import CHUNK_ROWS, AttentionBackward
from ..common import tma
from ..common.dsl import Value
from ..common.kernel import Maps
from ..common.pipeline import initialise_pipelines
from ..common.roles import run_roles
from ..common.shared import Arena
from ..common.writers import PanelWriter
from .backward_steps import BackwardContext, BackwardSteps
from .loading import Statistic, Stream, producer_roles
from .query_gradient import QueryGradient, QueryGradientMemory
from .statistics import FoldedStatistics, LoadedStatistics, RowStatistics, Statistics
from .storing import Output, Storer
from .tensors import sequence_map
from .wide_steps import WideSteps


class Backward(BackwardContext):
    def __init__(self, spec: AttentionBackward) -> None:
        super().__init__(spec, spec.transposed)
        self.order = -1 if spec.transposed else 1
        self.queries, self.keys = (self.tiling.rows, self.tiling.block)[:: self.order]
        self.members = spec.members if spec.transposed else 1
        gradients = {"grad_q": spec.grad_q, "grad_k": spec.grad_k, "grad_v": spec.grad_v}
        self.stored = {name: gradients[name] for name in (f"grad_{x}" for x in spec.gradients[-2:])}

    def tensor_maps(self) -> Maps:
        spec, length = self.spec, self.scheduler.rows.length
        maps = {
            "q": self.query_map(spec.q, self.queries, spec.head_dim),
            "k": self.key_map(spec.k, self.keys, spec.head_dim),
            "v": self.key_map(spec.v, self.keys, spec.value_dim),
            "grad_out": self.query_map(spec.grad_out, self.queries, spec.value_dim),
        }
        for name, tensor in self.stored.items():
            box = CHUNK_ROWS, spec.value_dim if name == "grad_v" else spec.head_dim
            maps[name] = sequence_map(tensor, spec.problem, length, spec.scheduler.heads, box)
        return maps | self.score_maps()

    def run(self, maps: Maps) -> None:
        spec, tiling, arena, problem = self.spec, self.tiling, Arena(), self.spec.problem
        query_stages, key_stages = (tiling.row_stages, tiling.stages)[:: self.order]
        needs_values, one_pass = spec.gradients != "v", spec.gradients == "qkv"
        k_stages = 2 if one_pass else key_stages  # dQ needs K one step into the next tile
        # memcheck takes the folded statistics for dense operands, so they must not come last.
        q_tile = arena.last_tiles(self.queries, spec.head_dim, query_stages)
        grad_out_tile = arena.tiles(self.queries, spec.value_dim, query_stages)
        k_tile = arena.tiles(self.keys, spec.head_dim, k_stages)
        v_tile = arena.tiles(self.keys, spec.value_dim, key_stages * needs_values)
        self.streamed = self.score_streams(arena, maps)
        memory = QueryGradientMemory(arena, spec) if one_pass else None
        if tiling.twins > 1 and needs_values:
            self.mailboxes = arena.take(2 * 2 * 4 * tiling.rows * tiling.block)
        self.statistics, lse, delta = self._statistics(arena)
        query_side = [
            Stream(arena, q_tile, query_stages, maps["q"], problem, True, lse),
            Stream(arena, grad_out_tile, query_stages, maps["grad_out"], problem, True, delta),
        ]
        key_side = [Stream(arena, k_tile, k_stages, maps["k"], problem)]
        if needs_values:
            key_side.append(Stream(arena, v_tile, key_stages, maps["v"], problem))
        self.rows, self.columns = (query_side, key_side)[:: self.order]
        self.released_rows = self.rows[one_pass:]
        for stream in (*self.released_rows, *self.columns):
            stream.pipeline.add_consumers(self.warps)
        self.scheduler.join(arena)
        has_room = one_pass or arena.free > 4096
        self.queue = queue = (
            self.work_queue(arena, 4) if has_room else self.work_queue(arena, 2, "split")
        )
        panels = PanelWriter(memory.outgoing, memory.part_bytes) if memory else None
        storer = Storer(arena, self.warps, self.packed, tiling.stages_output, panels)
        columns = [[stream] for stream in (*self.columns, *self.streamed)]
        producers = producer_roles(self.scheduler, queue, self.rows, columns, self.members)
        if memory:
            producers.append(memory.role(queue, key_side[0], self.iterator))

        def consume(warp: Value) -> None:
            fused = QueryGradient(memory, spec.dtype, k_tile, warp) if memory else None
            outputs = [Output(tensor, maps[name]) for name, tensor in self.stored.items()]
            steps = WideSteps(self, warp) if tiling.twins > 1 else BackwardSteps(self, fused, warp)
            if tiling.twins > 1:
                outputs = [output.twins_half(warp, spec.head_dim // 2) for output in outputs]
            with queue.each() as slot:
                results = list(zip(outputs, steps.run_tile(slot), strict=True))
                if fused:
                    fused.wait_outbox_free()
                storer.write(queue.read(slot), warp, results)
            if fused:
                fused.flush()
            tma.wait_sources_read()

        initialise_pipelines(arena)
        scans_mask = spec.padding is not None and not spec.transposed
        run_roles(producers, consume, tiling.warpgroups, busy_producers=scans_mask)

    def _statistics(self, arena: Arena) -> tuple[Statistics, Statistic | None, Statistic | None]:
        """Also what travels with Q and with dO."""
        spec = self.spec
        if not spec.transposed:
            return RowStatistics(spec, self.mask), None, None
        statistics = (FoldedStatistics if spec.folds_statistics else LoadedStatistics)(arena, spec)
        delta = None if spec.gradients == "v" else Statistic(spec.delta, statistics.write_delta)
        return statistics, Statistic(spec.lse, statistics.write_lse), delta
