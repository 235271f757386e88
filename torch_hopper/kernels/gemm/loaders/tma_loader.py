"""An operand that TMA loads in two pieces, so that each CTA of a pair can send one to both."""

from itertools import product

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common import cluster, ptx, tma
from ...common.dsl import Int64, Value, either, loop, minimum, select, when
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ..layout import Layout
from ..work import Work
from .loader import Loader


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
        return self.layout.coordinates(work, strided + piece * (self._shape.rows // 2))

    def piece_k(self, k: Value, piece: Value) -> Value:
        return k

    def _place(self, work: Work, block: Value, piece: Value) -> tuple[Value, list[Value]]:
        k = self.piece_k(work.first_k + block * self.spec.block_k, piece)
        dense, strided = self._dense_first(self.position(work), k)
        return dense, self.piece_coordinates(work, strided, piece)

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        policy = select(self._streams != 0, Int64(tma.EVICT_FIRST), tma.EVICT_NORMAL)

        def load(piece: Value, multicast: bool) -> None:
            dense, outer = self._place(work, block, piece)
            target = tile.from_row(piece * (tile.rows // 2))
            tma.load_tile(
                self.descriptor(maps, piece), target, outer, full, dense, multicast, policy
            )

        def load_both() -> None:
            load(0, multicast=False)
            load(1, multicast=False)

        either(self._sharers > 1, lambda: load(cluster.rank(), multicast=True), load_both)

    def prefetch(self, work: Work, blocks: int) -> None:
        columns = range(0, self._shape.columns, self._shape.panel)
        for block in loop(0, minimum(work.blocks, blocks)):
            with when(ptx.elected()):
                for piece, column in product((0, 1), columns):
                    dense, outer = self._place(work, block, piece)
                    tma.prefetch_box(
                        self.descriptor(self.cta.maps, piece), [dense + column, *outer]
                    )
