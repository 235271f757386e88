"""The attention forward kernel, after FlashAttention-3 (Shah et al., arXiv:2407.08608).

    warp 0         schedules tiles; loads Q  --work queue-->  every other warp
    warps 1, 2     stream K and V            --pipelines--->  consumers
    warp 3         streams a bias            --pipeline---->  consumers
    warpgroups 1+  64 queries each: S = Q K^T, P = softmax(S), O += P V

Shared memory holds the stages of Q, K and V; O goes out from registers.

A step starts the next S and the previous P V together. Warpgroups start their steps in turns, so
one's softmax hides behind another's MMAs. The steps run on across tiles: a tile's last P V shares
its step with the next tile's first S.
"""

from typing import TypeVar

from ...specs.attention.kernels import CHUNK_ROWS, Attention, AttentionForward
from ..common import ptx, tma
from ..common.dsl import Float32, Value, when
from ..common.kernel import Maps
from ..common.pipeline import initialise_pipelines
from ..common.roles import Role, run_roles
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers, row_of
from .forward_steps import ForwardContext, ForwardSteps
from .loading import Buffers, Stream, producer_roles
from .softmax import Normaliser, add_sink
from .storing import Output, Storer
from .tensors import query_index
from .work import Work

_Spec = TypeVar("_Spec", bound=Attention)


class ForwardKernel(ForwardContext[_Spec]):
    """What the forward shares with its forms for a cache and for 8 bits."""

    steps: type[ForwardSteps] = ForwardSteps
    has_busy_producers = False

    def __init__(self, spec: _Spec) -> None:
        super().__init__(spec)
        pairs = zip((spec.tile_widths[0], *spec.tile_widths), spec.item_bytes, strict=True)
        self.query_units, self.key_units, self.value_units = (dim * n // 2 for dim, n in pairs)

    def tensor_maps(self) -> Maps:
        spec, tiling = self.spec, self.tiling
        maps = {
            "q": self.query_map(spec.q, tiling.rows, self.query_units),
            "k": self.key_map(spec.k, tiling.block, self.key_units),
            "v": self.key_map(spec.v, tiling.block, self.value_units),
        }
        if tiling.stages_output:
            maps["out"] = self.query_map(spec.out, CHUNK_ROWS, spec.value_dim)
        return maps | self.score_maps()

    def run(self, maps: Maps) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        q_tile = arena.tiles(tiling.rows, self.query_units, tiling.row_stages)
        k_tile = arena.tiles(tiling.block, self.key_units, tiling.stages)
        v_tile = arena.tiles(tiling.block, self.value_units, tiling.stages)
        self.streamed = self.score_streams(arena, maps)
        self.scheduler.join(arena)
        self.queue = self.work_queue(arena, slots=4)
        q = Stream(arena, q_tile, tiling.row_stages, maps["q"], spec.problem, is_query_side=True)
        k, v = self.kv_stream(arena, k_tile, maps, "k"), self.kv_stream(arena, v_tile, maps, "v")
        producers, keys, values = self.producers(arena, q, k, v)
        self.buffers = q, keys, values
        for buffers in self.buffers:
            buffers.pipeline.add_consumers(self.warps)
        self.storer = Storer(arena, self.warps, self.packed, tiling.stages_output)
        self.output, self.arena = Output(spec.out, maps.get("out")), arena
        initialise_pipelines(arena)
        warpgroups = tiling.warpgroups + self.helpers
        are_busy = self.has_busy_producers or spec.padding is not None
        run_roles(producers, self.consume, warpgroups, busy_producers=are_busy)

    def kv_stream(self, arena: Arena, tile: Tile, maps: Maps, name: str) -> Stream:
        return Stream(arena, tile, self.tiling.stages, maps[name], self.spec.problem)

    def producers(
        self, arena: Arena, q: Stream, k: Stream, v: Stream
    ) -> tuple[list[Role], Buffers, Buffers]:
        """Their roles, and where the consumers find K and V."""
        columns = [[stream] for stream in (k, v, *self.streamed)]
        return producer_roles(self.scheduler, self.queue, [q], columns), k, v

    def consume(self, warp: Value) -> None:
        self.steps(self, warp).run()
        tma.wait_sources_read()

    def write_output(
        self, work: Work, warp: Value, output: list[Value], factors: list[Value]
    ) -> None:
        values = [value * factors[row_of(i)] for i, value in enumerate(output)]
        self.storer.write(work, warp, [(self.output, ptx.pack(values, self.spec.out_dtype))])

    def write_lse(self, work: Work, warp: Value, terms: list[list[Value]]) -> None:
        """One or two for each row."""
        for row, row_terms in zip(work.thread_rows(warp), terms, strict=True):
            index = query_index(self.spec.problem, work.batch, work.head, work.row_origin + row)
            is_stored = (row < work.rows) & (ptx.lane_index() & 3 == 0)
            ptx.store("global", self.spec.lse + 4 * len(row_terms) * index, row_terms, is_stored)


class Forward(ForwardKernel[AttentionForward]):
    def write(self, work: Work, warp: Value, output: list[Value], rows: list[Normaliser]) -> None:
        spec, factors, lses = self.spec, Registers(2, Float32(0)), Registers(2, Float32(0))
        factors.set([row.factor for row in rows])
        lses.set([row.base + row.rest for row in rows])
        with when((spec.sinks != 0) & (work.sequence >= 0)):
            sink = ptx.load("global", ptx.advanced(spec.sinks, (work.head, 4)), Float32)[0]
            results = [add_sink(*row, sink) for row in zip(factors.get(), lses.get(), strict=True)]
            factors.set([factor for factor, _ in results])
            lses.set([lse for _, lse in results])
        keep_scale = spec.dropout.keep_scale if spec.dropout else 1.0
        self.write_output(work, warp, output, [factor * keep_scale for factor in factors.get()])
        self.write_lse(work, warp, [[lse] for lse in lses.get()])
