"""The ring of stages, and the producer warps that fill it.

A stage holds one block of K of both operands. After a tile's last block, its part of C passes
through the same stages, so that it needs no memory of its own and arrives ahead of time.
"""

from collections.abc import Iterator

from cutlass import Int32, Int64

from ...specs.base import ITEM_BYTES
from ...specs.gemm import BLOCK_BYTES, Gemm, Problem, Raster, Scales
from ..common import cluster, ptx, tma
from ..common.control import Value, either, loop, select, when
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Ring
from .maps import Maps, operand_tile, outer_coordinates
from .schedule import Work


class Stages:
    def __init__(self, arena: Arena, spec: Gemm, raster: Raster) -> None:
        self.spec, self.raster, tiling = spec, raster, spec.tiling
        self.size = BLOCK_BYTES * (tiling.rows + tiling.columns)
        self.blocks_in_cluster = raster.cluster_rows * raster.cluster_columns
        self._memory = arena.take(spec.stages * self.size, 1024)
        self._scales_size = 4 * (tiling.rows + tiling.columns) * spec.scales_blocks
        self._scales = arena.take(spec.stages * self._scales_size)
        readers = 4 * tiling.sharing_groups * self.blocks_in_cluster
        self.ring = Ring(arena, spec.stages, 1 + 32 * spec.scales_blocks, readers)

    def operands(self, stage: Value) -> tuple[Tile, Tile]:
        spec, address = self.spec, self._memory + stage * self.size
        a = operand_tile(address, spec.tiling.rows, spec.a_transposed)
        return a, operand_tile(address + a.size, spec.tiling.columns, spec.b_transposed)

    def scales(self, stage: Value) -> Value:
        """The factors of the rows, and then of the columns."""
        return self._scales + stage * self._scales_size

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

    def release(self, cursor: Cursor) -> None:
        """To every block of the cluster, as each may write this one's stage."""
        lane = ptx.lane_index()
        barrier = cluster.in_block(cursor.empty.address, lane & (self.blocks_in_cluster - 1))
        text = "@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];"
        ptx.instruction(text, barrier, lane < self.blocks_in_cluster)
        cursor.advance()


class Loader:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._spec, self._cursor = stages, stages.spec, Cursor(stages.ring)

    def load_operands(self, maps: Maps, work: Work) -> None:
        spec, raster, cursor = self._spec, self._stages.raster, self._cursor
        for block in loop(0, work.blocks):
            a, b = self._stages.operands(cursor.wait_empty())
            depth = work.depth + block * spec.block_depth
            with when(ptx.elected()):
                cursor.full.arrive_expecting(self._stages.size)
                self._load(maps.a, a, work, depth, raster.cluster_columns > 1, is_a=True)
                self._load(maps.b, b, work, depth, raster.cluster_rows > 1, is_a=False)
            cursor.advance()

    def _load(
        self, tensor_map: Value, tile: Tile, work: Work, depth: Value, shared: Value, is_a: bool
    ) -> None:
        spec, full, raster = self._spec, self._cursor.full, self._stages.raster
        once = (raster.streams_a if is_a else raster.streams_b) != 0
        position, transposed = (
            (work.row, spec.a_transposed) if is_a else (work.column, spec.b_transposed)
        )
        depth = depth if ITEM_BYTES[spec.a_dtype] == 2 else depth >> 1
        dense, strided = (position, depth) if transposed else (depth, position)

        def load(half: Value, multicast: bool) -> None:
            outer = [strided + half * (tile.rows // 2), *outer_coordinates(spec, work, is_a)]
            if spec.is_gated and not is_a:
                outer = [strided, half, 0]
            target = tile.from_row(half * (tile.rows // 2))
            tma.load_tile(tensor_map, target, outer, full, dense, multicast, once)

        def load_both() -> None:
            load(0, multicast=False)
            load(1, multicast=False)

        either(shared, lambda: load(cluster.rank(), multicast=True), load_both)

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
        """The role of a second warp. Its copies arrive on the stage's barrier by themselves."""
        tiling, cursor, lane = self._spec.tiling, self._cursor, ptx.lane_index()
        per_column = self._spec.scaling == "columns"
        for block in loop(0, work.blocks):
            target = self._stages.scales(cursor.wait_empty()) + 4 * lane
            depth = Int64((work.depth >> 7) + block)

            def copy(
                scales: Scales,
                index: Value,
                offset: int,
                target: Value = target,
                depth: Value = depth,
            ) -> None:
                element = Int64(index) * Int64(scales.stride) + depth * Int64(scales.depth_stride)
                text = f"cp.async.ca.shared.global [$0+{4 * offset}], [$1], 4;"
                ptx.instruction(text, target, scales.address + 4 * element)

            for first in range(0, tiling.rows, 32):
                copy(rows, ptx.minimum(work.row + first + lane, problem.m - 1), first)
            for first in range(0, tiling.columns if per_column else 1, 32):
                column = ptx.minimum(work.column + first + lane, problem.n - 1)
                copy(columns, column if per_column else column >> 7, tiling.rows + first)
            ptx.instruction(
                "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", cursor.full.address
            )
            cursor.advance()

    def drain(self) -> None:
        """The block must outlive its partner's releases."""
        for _ in loop(0, select(self._stages.blocks_in_cluster > 1, Int32(self._spec.stages), 0)):
            self._cursor.wait_empty()
            self._cursor.advance()
