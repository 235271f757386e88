"""A sparse weight's values, and behind them in the stage its metadata."""

from ....specs.gemm import sparse
from ....specs.gemm.kernels import Gemm
from ....specs.gemm.sparse import METADATA_COLUMNS, METADATA_ROWS, METADATA_WORDS
from ...common import ptx, tma
from ...common.dsl import Value
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ..work import Work
from .tma_loader import TmaLoader

_UNITS = 2 * METADATA_WORDS


def metadata_tile(values: Tile) -> Tile:
    """It has a row for each warp's 16 rows."""
    return Tile(values.address + values.size, values.rows // METADATA_ROWS, _UNITS)


class SparseLoader(TmaLoader):
    def __init__(self, part: sparse.SparseLoader, spec: Gemm, name: str) -> None:
        super().__init__(part, spec, name)
        self._metadata = part.metadata
        self.expected_bytes += metadata_tile(self._shape).size

    def _dense_first(self, position: Value, k: Value) -> tuple[Value, Value]:
        return (k + 3) >> 2 << 1, position

    def tensor_maps(self) -> Maps:
        (m, _, k, _), (address, stride, _, _) = self.spec.problem, self._metadata
        extents = _UNITS * ptx.ceil_div(k, METADATA_COLUMNS), ptx.ceil_div(m, METADATA_ROWS)
        box = metadata_tile(self._shape).rows, _UNITS
        return super().tensor_maps() | {"metadata": tma.tile_map(address, extents, [stride], *box)}

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        super().load(maps, tile, work, block, full)
        first = _UNITS * ((work.first_k >> 6) + block)
        tma.load_tile(maps["metadata"], metadata_tile(tile), [work.row >> 4], full, first)
