"""Attention over a K/V cache, for generation.

It is the forward kernel with one consumer warpgroup and other producers. A tile's rows are all the
queries of all the query heads of one K/V head, and it sees one split of the keys. Each split writes
its own output and log-sum-exp, as one more batch, which `Merge` then combines.

Keys arrive 16 at a time, each piece from its own page, and clipped at the cache's length.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, cute

from ...specs.attention import PAGE_MULTIPLE, AttentionOverCache, Cache, Problem
from ..common import ptx, tma
from ..common.control import Value, loop, select, when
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
from ..common.segments import FAR, WRAP
from ..common.shared import Arena
from ..common.sync import Cursor
from ..common.tma import MapArgument
from .band import Band
from .forward_steps import ForwardSteps, Results
from .loading import Stream, sequence_map
from .storing import Output, Storer
from .work import Work


class _GroupedBand(Band):
    group: Value

    def position(self, work: Work, row: Value) -> Value:
        return ptx.unsigned_divmod(row, self.group)[0] + work.shift


def _cache_map(tensor: cute.Tensor, unit: Value, columns: int) -> Any:
    """Clips as for packed sequences.

    A page's end counts `unit` elements, which divide both strides.
    """
    _, slots, heads, dim = tensor.shape
    row_stride = select(slots > 1, Int64(tensor.stride[1]), 0)
    strides = [row_stride, select(heads > 1, Int64(tensor.stride[2]), 0), unit, WRAP - row_stride]
    return tma.tile_map(
        tensor.iterator.toint(),
        [dim, FAR, heads, 2**31 - 1, FAR + 1],
        strides,
        PAGE_MULTIPLE,
        columns,
    )


class Cached:
    def __init__(self, spec: AttentionOverCache) -> None:
        self.spec, self.tiling = spec, spec.tiling

    def arguments(self) -> tuple:
        """For K and for V, `units` holds the unit, and the strides of pages and slots in it."""
        tensors = [tensor_argument(self.spec.dtype, 4) for _ in ("q", "k", "v", "out")]
        units = tuple((Int64(0), Int32(0), Int32(0)) for _ in "kv")
        return (
            *tensors,
            tensor_argument("float32", 3, alignment=4),
            *map(scalar_arguments, (Problem, Cache)),
            units,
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
        cache: tuple,
        units: tuple,
        stream: Any,
    ) -> None:
        spec, problem = self.spec, Problem(*problem)
        batches, rows, heads, width = out.shape
        tickets = batches * heads * ptx.ceil_div(rows, self.tiling.rows)
        kernel = self.fmha_kvcache(
            sequence_map(q, problem, self.tiling.rows, spec.head_dim),
            _cache_map(k, units[0][0], spec.head_dim),
            _cache_map(v, units[1][0], spec.value_dim),
            (Strided.of(out), Strided.of(lse)),
            (rows, heads, width, tickets),
            problem,
            Cache(*cache),
            units,
        )
        launch_specialised(kernel, ptx.minimum(tickets, problem.processors), 1, stream)

    @device
    def fmha_kvcache(
        self,
        q_map: MapArgument,
        k_map: MapArgument,
        v_map: MapArgument,
        outputs: tuple,
        sizes: tuple,
        problem: Problem,
        cache: Cache,
        units: tuple,
    ) -> None:
        spec, tiling, arena = self.spec, self.tiling, Arena()
        rows, heads, width, tickets = sizes
        q_tile = arena.tiles(tiling.rows, spec.head_dim, tiling.row_stages)
        k_tile, v_tile = (
            arena.tiles(tiling.block, dim, tiling.stages) for dim in (spec.head_dim, spec.value_dim)
        )
        q = Stream(arena, q_map, q_tile, tiling.row_stages, 4, is_query_side=True)
        k = Stream(arena, k_map, k_tile, tiling.stages, 4, is_query_side=False)
        v = Stream(arena, v_map, v_tile, tiling.stages, 4, is_query_side=False)
        queue, storer = (
            WorkQueue(arena, Work, readers=6, slots=4),
            Storer(arena, 4, False, staged=False),
        )
        band = _GroupedBand(problem.left, problem.right)
        band.group = cache.group

        def plan() -> None:
            outbox, cursor = Cursor(queue.ring), Cursor(q.ring)
            for ticket in loop(cute.arch.block_idx()[0], tickets, cute.arch.grid_dim()[0]):
                rest, head = ptx.unsigned_divmod(ticket, heads)
                batch, tile = ptx.unsigned_divmod(rest, ptx.ceil_div(rows, tiling.rows))
                work = Work(row=tile * tiling.rows, rows=rows, head=head, kv_head=head, batch=batch)
                work = self._with_keys(work, band, problem, cache)
                queue.publish(outbox, work)
                q.load(cursor, work._replace(batch=work.sequence), head, (work.row, 0, rows), False)
            queue.publish(outbox, Work())

        def consume(warp: Value) -> None:
            results = Results(
                spec, problem, storer, warp, Output(None, outputs[0], width), outputs[1]
            )
            ForwardSteps(spec, problem, band, heads, queue, (q, k, v), results, warp).run()

        streamers = [
            _streamer(queue, stream, cache, *own[1:])
            for stream, own in zip((k, v), units, strict=True)
        ]
        run_roles([plan, *streamers], consume, 1)

    def _with_keys(self, work: Work, band: Band, problem: Problem, cache: Cache) -> Work:
        sequence, split = ptx.unsigned_divmod(work.batch, cache.splits)
        stored = ptx.load("global", cache.lengths + Int64(sequence) * 4, Int32)[0]
        length, block = ptx.clamp(stored, 0, cache.capacity), self.tiling.block
        shift = select(
            problem.top_left != 0, 0, length - ptx.unsigned_divmod(work.rows, cache.group)[0]
        )
        work = work._replace(sequence=sequence, columns=length, shift=shift)
        first, blocks = band.block_range(work, self.tiling.rows, block)
        each, extra = ptx.unsigned_divmod(blocks, cache.splits)
        first, blocks = (
            first + (split * each + ptx.minimum(split, extra)) * block,
            each + Int32(split < extra),
        )
        # A split without keys visits one block past the end, which reads as zeros.
        return work._replace(
            blocks=ptx.maximum(blocks, 1),
            first_column=select(blocks > 0, first, length),
            column_step=block,
        )


def _streamer(
    queue: WorkQueue[Work], stream: Stream, cache: Cache, page_stride: Value, slot_stride: Value
) -> Callable[[], None]:
    def locate(work: Work, position: Value) -> tuple[Value, Value]:
        """A piece's coordinates in the clipped dimension and in that of the ends."""
        valid = ptx.clamp(work.columns - position, 0, PAGE_MULTIPLE)
        index, slot = ptx.unsigned_divmod(position, cache.page_size)
        entry = cache.table + (Int64(work.sequence) * cache.table_stride + Int64(index)) * 4
        listed = ptx.load("global", entry, Int32, guard=(cache.table != 0) & (valid > 0))[0]
        page = select(cache.table != 0, ptx.clamp(listed, 0, cache.pages - 1), work.sequence)
        return FAR - valid, page * page_stride + (slot + valid) * slot_stride

    def run() -> None:
        cursor, firsts = Cursor(stream.ring), range(0, stream.tile.rows, PAGE_MULTIPLE)
        with queue.each() as slot:
            work = queue.read(slot)
            for index in loop(0, work.blocks):
                own = locate(
                    work,
                    work.column(index) + PAGE_MULTIPLE * (ptx.lane_index() & (len(firsts) - 1)),
                )
                pieces = [
                    [ptx.shuffle(value, lane) for value in own] for lane in range(len(firsts))
                ]
                tile = stream.tile.stage(cursor.wait_empty())
                with when(ptx.elected()):
                    cursor.full.arrive_expecting(tile.size)
                    for first, (row, end) in zip(firsts, pieces, strict=True):
                        outer = row, work.kv_head, end, FAR
                        tma.load_tile(stream.tensor_map, tile.from_row(first), outer, cursor.full)
                cursor.advance()

    return run
