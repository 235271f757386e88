"""GEMMs on weights in which two of each four elements along K are zero.

Only WGMMA's left operand can be sparse. So the weight is A, and the product is stored transposed.
"""

from dataclasses import dataclass
from types import MappingProxyType

from ..base import HALVES, ceil_div, runtime
from .kernels import Elementwise
from .parts import Batched, Bias, Composition, Loader, MainLoop, Matrix, Store
from .tilings import Tiling

METADATA_ROWS, METADATA_COLUMNS, METADATA_WORDS = 16, 64, 32
"""So many rows and columns of a weight have so many words of metadata: one for each lane."""


def metadata_shape(rows: int, columns: int) -> tuple[int, int, int]:
    row_blocks = (rows + METADATA_ROWS - 1) // METADATA_ROWS
    return row_blocks, (columns + METADATA_COLUMNS - 1) // METADATA_COLUMNS, METADATA_WORDS


@dataclass(frozen=True)
class Sparsify(Elementwise):
    """`problem` counts the metadata's words, which are `out`. Other rows are whole pieces of 16."""

    kind = "sparsify"
    kernel = "sparsity:SparsifyKernel"

    dense: Matrix = runtime(Matrix())
    values: Matrix = runtime(Matrix())
    rows: int = runtime(0)
    columns: int = runtime(0)


@dataclass(frozen=True)
class Densify(Sparsify):
    """Its inverse, which reads `out`."""

    kind = "densify"
    kernel = "sparsity:DensifyKernel"


@dataclass(frozen=True)
class SparseLoader(Loader):
    """`matrix` holds the values that are kept. Their metadata follows them in each stage."""

    choices = MappingProxyType({"dtype": HALVES, "transposed": (False,)})
    compression = 2

    metadata: Matrix = runtime(Matrix())

    def extra_bytes(self, lines: int) -> int:
        return 1024 * ceil_div(lines // METADATA_ROWS * 4 * METADATA_WORDS, 1024)

    def check(self, gemm: Composition) -> None:
        is_left = gemm.a is self and gemm.scheduler == Batched() and not gemm.b.transposed
        gemm.require(is_left and gemm.output.is_transposed, "it is the A of a transposed product")


@dataclass(frozen=True)
class SparseLoop(MainLoop):
    def tiles(self, dtype: str) -> tuple[str, ...]:
        return "128x256", "128x128", "128x64", "128x16"

    def block_cycles(self, tiling: Tiling) -> int:
        """Shared memory is the limit, and each strip reads as much of A as 32 columns of B."""
        return tiling.rows * (tiling.columns + 32) // 64

    def check(self, gemm: Composition) -> None:
        gemm.require(isinstance(gemm.a, SparseLoader), "it needs a sparse loader")


@dataclass(frozen=True)
class RowBias(Bias):
    """Adds an element of the vector to each row."""


@dataclass(frozen=True)
class TransposedStore(Store):
    is_transposed = True

    @property
    def slots(self) -> tuple[int, int]:  # type: ignore[override]
        return (1, 2) if self.dtype in HALVES else (2, 2)

    def check(self, gemm: Composition) -> None:
        gemm.require(isinstance(gemm.a, SparseLoader), "only a sparse product is transposed")
