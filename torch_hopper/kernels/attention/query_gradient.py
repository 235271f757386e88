"""dQ in the one-pass backward, where every tile of keys adds its part to an fp32 copy.

The copy is [batch, heads, chunks, 16 * head_dim]. A chunk is 16 queries, kept in the order of a
warp's registers ([column // 8, lane, 4]), so that nothing needs regrouping on the way in. Packed
segment s starts at chunk `origin // 16 + s`, so that no two segments share one.

The MMA needs the dS of both warpgroups. It runs a step late, so that neither waits for it.
"""

from functools import partial

from ...specs.attention.kernels import CHUNK_ROWS, AttentionBackward
from ..common import ptx, tma, wgmma
from ..common.dsl import Int32, Int64, Value, Var, loop, select, when
from ..common.mma import Accumulator, PackedTile, SharedMatrix
from ..common.pipeline import Pipeline, PipelineState
from ..common.queue import WorkQueue
from ..common.roles import Role
from ..common.shared import Arena, Tile
from .iterators.block_iterator import BlockIterator
from .loading import Stream
from .tensors import row_address
from .work import Work


def first_chunk(origin: Value, segment: Value) -> Value:
    return ptx.unsigned_divmod(origin, CHUNK_ROWS)[0] + segment


class QueryGradientMemory:
    """Two buffers for dS, and each warp's outgoing part of dQ."""

    def __init__(self, arena: Arena, spec: AttentionBackward) -> None:
        self._spec, tiling = spec, spec.tiling
        # The warpgroups divide dQ by queries where a block has enough, and otherwise by columns.
        self.split_queries = tiling.block == tiling.rows
        self.columns = spec.head_dim // (1 if self.split_queries else tiling.warpgroups)
        self.part_bytes = 4 * CHUNK_ROWS * self.columns
        self.score_gradients = arena.tiles(tiling.rows, tiling.block, 2)
        self.outgoing = arena.take(4 * tiling.warpgroups * self.part_bytes, 1024)
        # Only its full barriers are used. Once dS is complete, every warp has finished the MMA
        # on the other buffer.
        self.pipeline = Pipeline(arena, 2).add_producers(4 * tiling.warpgroups)
        self.outboxes = [Pipeline(arena, 1).add_producers(4) for _ in range(tiling.warpgroups)]

    def role(self, queue: WorkQueue[Work], keys: Stream, iterator: BlockIterator) -> Role:
        """Of the producer warp that adds to the copy. It also releases K, after the last MMA."""
        queue.add_readers()
        for pipeline in (keys.pipeline, *self.outboxes):
            pipeline.add_consumers()
        return partial(self._add_to_copy, queue, keys, iterator)

    def _add_to_copy(self, queue: WorkQueue[Work], keys: Stream, iterator: BlockIterator) -> None:
        members, packed = self._spec.members, self._spec.problem.query_bounds != 0
        outboxes, key_state = list(map(PipelineState, self.outboxes)), PipelineState(keys.pipeline)

        def send(group: int, target: Value, queries: Value) -> None:
            outboxes[group].wait_full()
            with when(ptx.elected()):
                for warp in range(4):
                    chunk = 4 * group + warp if self.split_queries else warp
                    part = chunk if self.split_queries else 2 * chunk + group
                    source = self.outgoing + (4 * group + warp) * self.part_bytes
                    with when(CHUNK_ROWS * chunk < queries):
                        tma.add_to_global(target + part * self.part_bytes, source, self.part_bytes)
                tma.commit_stores()
                tma.wait_sources_read()
            ptx.sync_warp()
            outboxes[group].release()

        for group in range(len(outboxes)):
            send(group, Int64(0), Int32(0))
        with queue.each() as slot:
            for index in loop(0, queue.read(slot).blocks):
                for member in loop(0, members):
                    work = queue.read(slot)
                    start = iterator.column(work, index)
                    chunk = first_chunk(work.column_origin, select(packed, work.sequence + 1, 0))
                    target = row_address(
                        self._spec.grad_q,
                        work.batch,
                        chunk + (start >> 4),
                        work.head * members + member,
                    )
                    for group in range(len(outboxes)):
                        send(group, target, work.columns - start)
            key_state.release()


class QueryGradient:
    """One consumer warp's share."""

    def __init__(self, memory: QueryGradientMemory, dtype: str, keys: Tile, warp: Value) -> None:
        self._memory, self._dtype, self._keys, self._warp = memory, dtype, keys, warp
        self._state = PipelineState(memory.pipeline)
        self._outbox = PipelineState(Pipeline.one_of(memory.outboxes, warp >> 2))
        self._part = Accumulator(memory.columns)
        self.key_stage = Var(Int32(0))
        """Of the MMA that is owed. The first one is of nothing, and goes nowhere."""
        self._state.full.arrive()

    def exchange(self, score_gradients: PackedTile | None) -> None:
        """Wait until the previous step's dS is complete, and write this step's."""
        self._stage = self._state.wait_full()
        self._state.advance()
        if score_gradients:
            tile = self._memory.score_gradients.stage(self._state.stage)
            SharedMatrix(tile, self._dtype).store(score_gradients, self._warp)

    def start(self) -> None:
        tile, group = self._memory.score_gradients.stage(self._stage), self._warp >> 2
        keys = self._keys.stage(self.key_stage.get())
        if self._memory.split_queries:
            tile = tile.from_panel(group)
        else:
            keys = keys.from_panel(group)
        grad_scores, k = SharedMatrix(tile, self._dtype).T, SharedMatrix(keys, self._dtype)
        self._part.start(grad_scores, k, accumulate=False)

    def wait_outbox_free(self) -> None:
        """The tile's own gradients leave through the same memory."""
        self._outbox.wait_empty()

    def finish(self, pending: int) -> None:
        """Send the previous step's MMA on its way, and announce this step's dS."""
        self.wait_outbox_free()
        tma.wait_sources_read()
        wgmma.finish(self._part, pending=pending)
        address = self._memory.outgoing + self._warp * self._memory.part_bytes
        values = self._part.get()
        for index in range(0, len(values), 4):
            piece = values[index : index + 4]
            ptx.store("shared", address + 16 * ptx.lane_index(), piece, offset=128 * index)
        ptx.finish_shared_accesses()
        self._state.full.arrive()
        self._outbox.full.arrive()
        self._outbox.advance()

    def flush(self) -> None:
        self.exchange(None)
        self.start()
        self.finish(pending=0)
