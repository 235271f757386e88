"""An image, in pieces of one box by one block of channels. A pair of CTAs takes them in turns."""

import operator
from dataclasses import replace

from ....specs.conv import parts
from ....specs.conv.geometry import BOX, BOX_BITS
from ....specs.conv.kernels import ImplicitGemm
from ...common import cluster, tma
from ...common.dsl import Value, either
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ...gemm.loaders.loader import Loader
from ...gemm.work import Work
from ..layout import box_origin, image_map

_PIECE = Tile(0, BOX, BOX)


class ImageLoader(Loader[parts.ImageLoader]):
    def __init__(self, part: parts.ImageLoader, spec: ImplicitGemm, name: str) -> None:
        super().__init__(part, spec, name)
        self.boxes, self.window = spec.boxes, spec.window
        self._sharers = spec.raster.cluster_columns if name == "a" else spec.raster.cluster_rows
        self.expected_bytes = self._shape.size

    @property
    def is_busy(self) -> bool:
        return True

    def tensor_maps(self) -> Maps:
        return {self._name: image_map(self.part.matrix.address, self.part.image, self.boxes)}

    def of_box(self, box: Value) -> list[Value]:
        """A piece's coordinates are the sums of these and of its block's."""
        return [0, *box_origin(self.boxes, box)]

    def of_block(self, block: Value) -> list[Value]:
        return [block * BOX, 0, 0, 0, 0]

    def begin(self, work: Work) -> None:
        terms_of = self.of_block if self.part.transposed else self.of_box
        first, count = self.position(work) >> BOX_BITS, self._shape.size // _PIECE.size
        self._pieces = [terms_of(first + index) for index in range(count)]

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        terms_of = self.of_box if self.part.transposed else self.of_block
        along_k = terms_of((work.first_k >> BOX_BITS) + block)

        def load(first: int, step: int) -> None:
            for index in range(first, len(self._pieces), step):
                channel, *pixel = map(operator.add, self._pieces[index], along_k)
                piece = replace(_PIECE, address=tile.address).stage(index)
                tma.load_tile(maps[self._name], piece, pixel, full, channel, multicast=step > 1)

        def load_share() -> None:
            either(cluster.rank() == 0, lambda: load(0, 2), lambda: load(1, 2))

        either(self._sharers > 1, load_share, lambda: load(0, 1))
