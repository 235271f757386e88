"""The weight, with a dimension for each of a tap's coordinates. Past its channels lie zeros."""

from ....specs.conv import parts
from ....specs.conv.geometry import BOX, BOX_BITS
from ....specs.conv.kernels import ImplicitGemm
from ...common import tma
from ...common.dsl import Value
from ...common.kernel import Maps
from ...gemm.loaders.tma_loader import TmaLoader
from ...gemm.work import Work
from ..layout import digits


class FilterLoader(TmaLoader):
    has_edge_map = False

    def __init__(self, part: parts.FilterLoader, spec: ImplicitGemm, name: str) -> None:
        super().__init__(part, spec, name)
        self._image, self._counts = part.image, spec.window.counts

    def tensor_maps(self) -> Maps:
        channels, (*taps, filters), (*tap_strides, filter_stride) = self._image
        extents, strides = (channels, filters, *taps), (filter_stride, *tap_strides)
        box = self.box_rows, self._shape.columns
        return {self._name: tma.tile_map(self.part.matrix.address, extents, strides, *box)}

    def place(self, work: Work, block: Value, half: int, row: Value) -> tuple[Value, list[Value]]:
        channels, *tap = digits((work.first_k >> BOX_BITS) + block, self._counts)
        dense, strided = self._dense_first(self.position(work), channels * BOX)
        return dense, [strided + row, *tap]
