"""fp32 GEMMs on the tensor cores, after Henry, Tang and Heinecke (arXiv:1904.06376).

Three bf16 pieces add up to each fp32 number exactly, and six of their nine products are summed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..base import Address, Long, runtime
from .kernels import Elementwise
from .parts import Batched, Composition, MainLoop, Matrix, Step
from .tilings import Tiling

PIECES, PIECE_BLOCK = 3, 64
"""Along K, so many high pieces are followed by their middle ones, and then by their low ones."""
PIECE_SCALE = 2.0**23
"""It makes every piece of every subnormal number a normal one."""


class Strided(NamedTuple):
    """An fp32 operand as the caller gave it. Strides are in bytes."""

    address: Address = 0
    stride: Long = 0
    k_stride: Long = 0
    batch_stride: Long = 0


@dataclass(frozen=True)
class SplitIntoPieces(Elementwise):
    """`problem` is the source's shape with K padded to whole blocks, which get zeros."""

    kind = "gemm_pieces"
    kernel = "pieces:SplitIntoPiecesKernel"

    source: Matrix = runtime(Matrix())
    k: int = runtime(0)
    rows_are_k: int = runtime(0)


@dataclass(frozen=True)
class PiecesLoop(MainLoop):
    """A block holds all three pieces of both operands."""

    depth = PIECES

    def tiles(self, dtype: str) -> tuple[str, ...]:
        return "128x128", "128x64"

    def block_cycles(self, tiling: Tiling) -> int:
        return 6 * super().block_cycles(tiling)

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and gemm.a.dtype == "bfloat16"
        gemm.require(is_dense and gemm.epilogue[0] == Unscale(), "it sums scaled bf16 pieces")


@dataclass(frozen=True)
class Unscale(Step):
    """Undoes `PIECE_SCALE`, and computes sums that are not finite again, from the operands."""

    is_linear, reads_overhang, only_tiles = True, True, ("128x128", "128x64")

    a: Strided = runtime(Strided())
    b: Strided = runtime(Strided())
    k: int = runtime(0)
