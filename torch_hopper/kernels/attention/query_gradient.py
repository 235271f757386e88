"""dQ in the one-pass backward, where every tile of keys adds its part to an fp32 copy.

The copy is [batch, heads, chunks, 16 * head_dim]. A chunk is 16 queries, kept in the order of a
warp's registers ([column // 8, lane, 4]), so that nothing needs regrouping on the way in. Packed
segment s starts at chunk `origin // 16 + s`, so that no two segments share one.
"""

from cutlass import Int64

from ...specs.attention import CHUNK_ROWS, AttentionBackward
from ..common import ptx, tma, wgmma
from ..common.control import Value, select, when
from ..common.launch import Strided
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Ring, fence_async_proxy
from ..common.wgmma import by_columns
from .scores import Block


def first_chunk(origin: Value, segment: Value) -> Value:
    return ptx.unsigned_divmod(origin, CHUNK_ROWS)[0] + segment


class QueryGradientMemory:
    """Two buffers for dS, and each warp's outgoing part of dQ."""

    def __init__(self, arena: Arena, spec: AttentionBackward) -> None:
        tiling = spec.tiling
        # The warpgroups divide dQ by queries where a block has enough, and otherwise by columns.
        self.split_queries = tiling.block == tiling.rows
        self.columns = spec.head_dim // (1 if self.split_queries else tiling.groups)
        self.part_bytes = 4 * CHUNK_ROWS * self.columns
        self.score_gradients = arena.tiles(tiling.rows, tiling.block, 2)
        self.outgoing = arena.take(4 * tiling.groups * self.part_bytes, 128)
        # Only its full barriers are used. Once dS is complete, every warp has finished the product
        # on the other buffer.
        self.ring = Ring(arena, 2, 4 * tiling.groups, 1)


class QueryGradient:
    """One consumer warp's share."""

    def __init__(
        self, memory: QueryGradientMemory, spec: AttentionBackward, copy: Strided, packed: Value, warp: Value
    ) -> None:
        self._memory, self._dtype, self._copy = memory, spec.dtype, copy
        self._packed, self._warp = packed, warp
        self._cursor = Cursor(memory.ring)
        self._direct = "red" in spec.tiling.knobs
        self.part = wgmma.accumulator(memory.columns)

    def share(self, score_gradients: list[Value]) -> None:
        tile = self._memory.score_gradients.stage(self._cursor.stage)
        tile.from_row(16 * self._warp).write_operand(score_gradients)
        fence_async_proxy()
        ptx.sync_warp()
        self._cursor.full.arrive()

    def start(self, keys: Tile) -> None:
        tile, group = self._memory.score_gradients.stage(self._cursor.wait_full()), self._warp >> 2
        self._cursor.advance()
        if self._memory.split_queries:
            tile = tile.from_panel(group)
        else:
            keys = keys.from_panel(group)
        wgmma.start_product(self.part, by_columns(tile), by_columns(keys), self._dtype, accumulate=False)

    def add_to_copy(self, block: Block) -> None:
        memory, work, warp = self._memory, block.work, self._warp
        query = block.start + CHUNK_ROWS * (warp if memory.split_queries else warp & 3)
        chunk = first_chunk(work.column_origin, select(self._packed, work.sequence + 1, 0))
        target = self._copy.at(work.batch, block.query_head, chunk + (query >> 4))
        if not memory.split_queries:
            target += Int64((warp >> 2) * memory.part_bytes)
        source = memory.outgoing + warp * memory.part_bytes
        values = self.part.get()
        if self._direct:
            with when(query < work.columns):
                target += Int64(16 * ptx.lane_index())
                for index in range(0, len(values), 4):
                    ptx.instruction("red.global.add.v4.f32 [$0], {$1, $2, $3, $4};", target + 128 * index, *values[index : index + 4])
            return
        tma.wait_sources_read()
        ptx.sync_warp()
        address = source + 16 * ptx.lane_index()
        for index in range(0, len(values), 4):
            ptx.store("shared", address, values[index : index + 4], offset=128 * index)
        fence_async_proxy()
        ptx.sync_warp()
        with when(ptx.elected() & (query < work.columns)):
            tma.add_to_global(target, source, memory.part_bytes)

    def drain(self) -> None:
        """Shared memory must outlive the copies that read it."""
        tma.wait_sources_read()
