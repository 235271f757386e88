"""An operand that TMA loads. The CTAs that share a tile each send an equal part of its rows to all.

TMA fills a box with zeros more slowly than it loads one. So where nothing uses the results past the
end of M or N, it loads no box there, and the last rows have a descriptor with a box of their own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common import ptx, tma
from ...common.dsl import Int32, Int64, Value, either, instruction, maximum, select, when
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ..layout import Layout
from ..stages import place_in_cluster
from ..work import Work
from .loader import Loader, kept


class _Share(NamedTuple):
    """What a CTA loads of each block of a tile."""

    row: Value
    receivers: Value
    """A bit for each CTA of the cluster that gets it."""
    policy: Value
    """Its upper half."""
    lines: Value
    """So many rows of A or columns of B are left, from its first on."""
    map_offset: Value = 0


def _multicast_box(
    descriptor: Value,
    target: Value,
    coordinates: list[Value],
    full: Barrier,
    policy: Value,
    receivers: Value,
) -> None:
    """To each CTA of the cluster that has a bit in `receivers`."""
    rank = len(coordinates)
    text = (
        f"{{ .reg .b16 mask, unused; mov.b32 {{mask, unused}}, $4; cp.async.bulk.tensor.{rank}d"
        ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        f" [$0], [$1, {{{ptx.operand_list(5, rank)}}}], [$2], mask, $3; }}"
    )
    instruction(text, target, descriptor, full.address, policy, receivers, *map(Int32, coordinates))


class TmaLoader(Loader[parts.Loader]):
    has_edge_map = True
    """Where that is of use. Each descriptor costs the host, so one with several goes without."""

    def __init__(self, part: parts.Loader, spec: Gemm, name: str) -> None:
        super().__init__(part, spec, name)
        self.layout, raster = Layout(spec, is_operand=True, halves=part.halves), spec.raster
        self._sharers, self._streams = {
            "a": (raster.cluster_columns, raster.streams_a),
            "b": (raster.cluster_rows, raster.streams_b),
        }[name]
        self.has_edge_map &= spec.ignores_overhang and not part.transposed
        self._half_rows = self._shape.rows // part.halves
        self.box_rows = Int32(self._half_rows) >> (self._sharers >> 1)
        self.expected_bytes = self._shape.size
        self._share: _Share | None = None

    def _dense_first(self, position: Value, k: Value) -> tuple[Value, Value]:
        """TMA takes 8-bit elements in pairs."""
        k = k if ITEM_BYTES[self.part.dtype] == 2 else (k + 1) >> 1
        return (position, k) if self.part.transposed else (k, position)

    def _map(self, rows: Value) -> Value:
        extents = self._dense_first(self._size, self.spec.problem.k)
        return self.layout.describe(self.part.matrix, *extents, (rows, self._shape.columns))

    def tensor_maps(self) -> Maps:
        return {self._name: self._map(self.box_rows)}

    def edge_maps(self) -> Maps:
        if not self.has_edge_map:
            return {}
        rows = maximum(ptx.unsigned_divmod(self._size, self.box_rows)[1], 1)
        return {f"{self._name}_edge": self._map(rows)}

    def begin(self, work: Work) -> None:
        shape, share = self._shape, self._share_of_whole()
        if self.spec.ignores_overhang:
            whole = shape.columns if self.part.transposed else self._half_rows
            lines = ptx.clamp(self._size - self.position(work), 0, whole)
            if not self.has_edge_map:
                box = shape.panel if self.part.transposed else self.box_rows
                lines = ptx.ceil_div(lines, box) * box
            self.expected_bytes -= (whole - lines) * (shape.size // whole)
            share = share._replace(lines=lines if self.part.transposed else lines - share.row)
        if self.has_edge_map:
            maps = self.cta.maps
            distance = Int32(maps[f"{self._name}_edge"] - maps[self._name])
            share = share._replace(map_offset=select(share.lines < self.box_rows, distance, 0))
        self._share = _Share(*map(kept, share))

    def descriptor(self, maps: Maps, half: int) -> Value:
        return maps[self._name]

    def place(self, work: Work, block: Value, half: int, row: Value) -> tuple[Value, list[Value]]:
        """The dense coordinate and the others, of a row of the tile's half."""
        k = work.first_k + block * self.spec.block_k
        dense, strided = self._dense_first(self.position(work), k)
        return dense, self.layout.coordinates(work, strided + row, half)

    def _share_of_whole(self) -> _Share:
        rows, columns = self.spec.raster.cluster_rows, self.spec.raster.cluster_columns
        row, column = place_in_cluster(self.spec.raster)
        if self._name == "b":
            index, receivers = row, (Int32(1) << rows) - 1 << column * rows
        else:
            first_row = select(rows == 1, (Int32(1) << columns) - 1, 0b101)
            index, receivers = column, first_row << row
        policy = select(self._streams != 0, Int32(tma.EVICT_FIRST >> 32), tma.EVICT_NORMAL >> 32)
        return _Share(index * self.box_rows, receivers, policy, self._shape.size)

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        share = self._share or self._share_of_whole()
        policy = Int64(share.policy) << 32

        def boxes(row: Value) -> Iterator[tuple[Value, Tile, Value, list[Value]]]:
            for half in range(self.part.halves):
                descriptor = self.descriptor(maps, half) + Int64(share.map_offset)
                dense, outer = self.place(work, block, half, row)
                top = tile.from_row(half * self._half_rows + row).address
                for column in range(0, tile.columns, tile.panel):
                    with when(share.lines > column * self.part.transposed):
                        box = Tile(top + tile.offset(0, column), self._half_rows, tile.panel)
                        yield descriptor, box, dense + column, outer

        def send_share() -> None:
            for descriptor, box, dense, outer in boxes(share.row):
                place = [dense, *outer]
                _multicast_box(descriptor, box.address, place, full, policy, share.receivers)

        def load_all() -> None:
            for descriptor, box, dense, outer in boxes(0):
                tma.load_tile(descriptor, box, outer, full, dense, policy=policy)

        either(self._sharers > 1, send_share, load_all)
