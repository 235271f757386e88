"""An operand that TMA loads in two pieces, so that each CTA of a pair can send one to both.

Where four CTAs share it, their two pairs take turns at the blocks of K, and send to all four.
"""

from collections.abc import Iterator

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common import ptx, tma
from ...common.dsl import Int32, Int64, Value, either, instruction, select, when
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ..layout import Layout
from ..stages import place_in_cluster
from ..work import Work
from .loader import Loader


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
    def __init__(self, part: parts.Loader, spec: Gemm, name: str) -> None:
        super().__init__(part, spec, name)
        self.layout, raster = Layout(spec, is_operand=True, halves=part.halves), spec.raster
        self._sharers, self._streams = {
            "a": (raster.cluster_columns, raster.streams_a),
            "b": (raster.cluster_rows, raster.streams_b),
        }[name]
        self.expected_bytes = self._shape.size

    def _dense_first(self, position: Value, k: Value) -> tuple[Value, Value]:
        """TMA takes 8-bit elements in pairs."""
        k = k if ITEM_BYTES[self.part.dtype] == 2 else (k + 1) >> 1
        return (position, k) if self.part.transposed else (k, position)

    def tensor_maps(self) -> Maps:
        extents = self._dense_first(self._size, self.spec.problem.k)
        box = self._shape.rows // 2, self._shape.columns
        return {self._name: self.layout.describe(self.part.matrix, *extents, box)}

    def descriptor(self, maps: Maps, piece: Value) -> Value:
        return maps[self._name]

    def piece_coordinates(self, work: Work, strided: Value, piece: Value) -> list[Value]:
        first = strided + piece * (self._shape.rows // 2)
        return self.layout.coordinates(work, first if self.part.transposed else self._inside(first))

    def _inside(self, position: Value) -> Value:
        """TMA fills a box with zeros more slowly than it loads one.

        So a box past the end of M or N, whose results nothing uses, loads the first one again.
        """
        if self.spec.scheduler != parts.Batched() or self.spec.output.takes_whole_rows:
            return position
        return select(position < self._size, position, 0)

    def piece_k(self, k: Value, piece: Value) -> Value:
        return k

    def _place(self, work: Work, block: Value, piece: Value) -> tuple[Value, list[Value]]:
        k = self.piece_k(work.first_k + block * self.spec.block_k, piece)
        dense, strided = self._dense_first(self.position(work), k)
        return dense, self.piece_coordinates(work, strided, piece)

    def _sharing(self) -> tuple[Value, Value]:
        """This CTA's index among those that share its tile, and a bit for each of their ranks."""
        raster = self.spec.raster
        row, column = place_in_cluster(raster)
        if self._name == "b":
            return row, (Int32(1) << raster.cluster_rows) - 1 << column * raster.cluster_rows
        neighbours = 1 | Int32(1) << raster.cluster_rows
        far = select(raster.cluster_columns > 2, neighbours << 2 * raster.cluster_rows, 0)
        return column, (neighbours | far) << row

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        policy = select(self._streams != 0, Int64(tma.EVICT_FIRST), tma.EVICT_NORMAL)

        def boxes(piece: Value) -> Iterator[tuple[Value, Tile, Value, list[Value]]]:
            (dense, outer), rows = self._place(work, block, piece), tile.rows // 2
            for column in range(0, tile.columns, tile.panel):
                target = tile.from_row(piece * rows).address + tile.offset(0, column)
                first = self._inside(dense + column) if self.part.transposed else dense + column
                yield self.descriptor(maps, piece), Tile(target, rows, tile.panel), first, outer

        def send_one() -> None:
            index, receivers = self._sharing()
            with when((2 * block ^ index) & self._sharers - 2 == 0):
                for descriptor, box, dense, outer in boxes(index & 1):
                    _multicast_box(
                        descriptor, box.address, [dense, *outer], full, policy, receivers
                    )

        def load_both() -> None:
            for piece in (0, 1):
                for descriptor, box, dense, outer in boxes(piece):
                    tma.load_tile(descriptor, box, outer, full, dense, policy=policy)

        either(self._sharers > 1, send_one, load_both)
