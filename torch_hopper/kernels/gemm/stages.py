"""The ring of stages, and the producer warps that fill it.

A stage holds one block of K of both operands. After a tile's last block, its part of C passes
through the same stages, so that it needs no memory of its own and arrives ahead of time.
"""

from collections.abc import Iterator
from itertools import product

from cutlass import Int32, Int64

from ...specs.base import ITEM_BYTES
from ...specs.gemm import BLOCK_BYTES, Gemm, Problem, Raster, Scales
from ..common import cluster, ptx, tma
from ..common.control import Value, either, loop, select, when
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Ring
from .maps import Maps, operand_tile, outer_coordinates
from .schedule import Work

_PREFETCHED_BLOCKS = 8


class Stages:
    def __init__(self, arena: Arena, spec: Gemm, raster: Raster) -> None:
        self.spec, self.raster, tiling = spec, raster, spec.tiling
        self.size = BLOCK_BYTES * (tiling.rows + tiling.columns)
        self.blocks_in_cluster = raster.cluster_rows * raster.cluster_columns
        self._memory = arena.take(spec.stages * self.size, 1024)
        self._unranked = arena.unranked(self._memory)
        self._scales = arena.take(spec.stages * spec.scale_bytes)
        readers = 4 * tiling.sharing_groups * self.blocks_in_cluster
        self.ring = Ring(arena, spec.stages, 1 + spec.scales_blocks, readers)

    def operands(self, stage: Value, for_wgmma: bool = False) -> tuple[Tile, Tile]:
        spec = self.spec
        address = (self._unranked if for_wgmma else self._memory) + stage * self.size
        a = operand_tile(address, spec.tiling.rows, spec.a_transposed)
        return a, operand_tile(address + a.size, spec.tiling.columns, spec.b_transposed)

    def scales(self, stage: Value) -> Value:
        """The factors of the rows, and then of the columns."""
        return self._scales + stage * self.spec.scale_bytes

    def addend_layout(self, dtype: str) -> list[range]:
        """For each stage that C takes, the first columns of its panels."""
        tiling, width = self.spec.tiling, BLOCK_BYTES // ITEM_BYTES[dtype]
        step = self.size // (BLOCK_BYTES * tiling.rows) * width
        return [
            range(i, min(i + step, tiling.columns), width) for i in range(0, tiling.columns, step)
        ]

    def addend_panels(self, stage: Value, columns: range) -> Iterator[tuple[int, Tile]]:
        first = Tile(self._memory + stage * self.size, self.spec.tiling.rows, 64)
        return ((column, first.stage(index)) for index, column in enumerate(columns))

    def release(self, cursor: Cursor, guard: Value = True) -> None:
        """To every block of the cluster, as each may write this one's stage."""
        lane = ptx.lane_index()
        barrier = cluster.in_block(cursor.empty.address, lane & (self.blocks_in_cluster - 1))
        text = "@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];"
        ptx.instruction(text, barrier, (lane < self.blocks_in_cluster) & guard)
        cursor.advance(Int32(guard))


def _factor(scales: Scales, index: Value, depth: Value) -> Value:
    element = Int64(index) * Int64(scales.stride) + Int64(depth) * Int64(scales.depth_stride)
    return scales.address + 4 * element


class Loader:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._spec, self._cursor = stages, stages.spec, Cursor(stages.ring)

    def load_operands(self, maps: Maps, work: Work) -> None:
        cursor = self._cursor
        for block in loop(0, work.blocks):
            a, b = self._stages.operands(cursor.wait_empty())
            with when(ptx.elected()):
                cursor.full.arrive_expecting(self._stages.size)
                self._load(maps.a, a, work, block, is_a=True)
                self._load(maps.b, b, work, block, is_a=False)
            cursor.advance()

    def prefetch_b(self, tensor_map: Value, work: Work) -> None:
        tile = self._stages.operands(0)[1]
        for block in loop(0, ptx.minimum(work.blocks, _PREFETCHED_BLOCKS)):
            with when(ptx.elected()):
                for half, column in product((0, 1), range(0, tile.columns, tile.panel)):
                    dense, *outer = self._place(tile, work, block, half, is_a=False)
                    tma.prefetch_box(tensor_map, [dense + column, *outer])

    def _place(self, tile: Tile, work: Work, block: Value, half: Value, is_a: bool) -> list[Value]:
        """The coordinates of one half of an operand's tile."""
        spec, depth = self._spec, work.depth + block * self._spec.block_depth
        position, transposed = (
            (work.row, spec.a_transposed) if is_a else (work.column, spec.b_transposed)
        )
        depth = depth if ITEM_BYTES[spec.a_dtype] == 2 else depth >> 1
        dense, strided = (position, depth) if transposed else (depth, position)
        if spec.is_gated and not is_a:
            return [dense, strided, half, 0]
        return [dense, strided + half * (tile.rows // 2), *outer_coordinates(spec, work, is_a)]

    def _load(self, tensor_map: Value, tile: Tile, work: Work, block: Value, is_a: bool) -> None:
        full, raster = self._cursor.full, self._stages.raster
        sharers, streams = (
            (raster.cluster_columns, raster.streams_a)
            if is_a
            else (raster.cluster_rows, raster.streams_b)
        )
        policy = select(streams != 0, Int64(tma.EVICT_FIRST), tma.EVICT_NORMAL)

        def load(half: Value, multicast: bool) -> None:
            dense, *outer = self._place(tile, work, block, half, is_a)
            target = tile.from_row(half * (tile.rows // 2))
            tma.load_tile(tensor_map, target, outer, full, dense, multicast, policy)

        def load_both() -> None:
            load(0, multicast=False)
            load(1, multicast=False)

        either(sharers > 1, lambda: load(cluster.rank(), multicast=True), load_both)

    def load_addend(self, tensor_map: Value, work: Work, dtype: str) -> None:
        cursor, units = self._cursor, ITEM_BYTES[dtype] // 2
        for columns in self._stages.addend_layout(dtype):
            panels = list(self._stages.addend_panels(cursor.wait_empty(), columns))
            with when(ptx.elected()):
                cursor.full.arrive_expecting(sum(tile.size for _, tile in panels))
                for column, tile in panels:
                    outer = work.row, work.batch, 0
                    tma.load_tile(
                        tensor_map, tile, outer, cursor.full, (work.column + column) * units
                    )
            cursor.advance()

    def load_scales(self, work: Work, problem: Problem, rows: Scales, columns: Scales) -> None:
        """The role of a second warp. A copy for each lane would stall the products by a tenth."""
        tiling, cursor = self._spec.tiling, self._cursor
        per_column = self._spec.scaling == "columns"
        vectors = [(rows, work.row, problem.m, tiling.rows)]
        vectors += [(columns, work.column, problem.n, tiling.columns)] * per_column
        sizes = [4 * ptx.clamp((end - first + 3) & -4, 0, most) for _, first, end, most in vectors]
        for block in loop(0, work.blocks):
            target, depth = self._stages.scales(cursor.wait_empty()), (work.depth >> 7) + block
            with when(ptx.elected()):
                if not per_column:
                    shared = _factor(columns, ptx.minimum(work.column, problem.n - 1) >> 7, depth)
                    text = "cp.async.ca.shared.global [$0], [$1], 4;"
                    ptx.instruction(text, target + 4 * tiling.rows, shared)
                    text = "cp.async.mbarrier.arrive.shared::cta.b64 [$0];"
                    ptx.instruction(text, cursor.full.address)
                cursor.full.arrive_expecting(sum(sizes))
                for (scales, first, _, most), size in zip(vectors, sizes, strict=True):
                    with when(size > 0):
                        tma.load_bytes(target, _factor(scales, first, depth), size, cursor.full)
                    target += 4 * most
            cursor.advance()

    def drain(self) -> None:
        """The block must outlive its partner's releases."""
        for _ in loop(0, select(self._stages.blocks_in_cluster > 1, Int32(self._spec.stages), 0)):
            self._cursor.wait_empty()
            self._cursor.advance()
