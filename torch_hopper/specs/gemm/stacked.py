"""GEMMs on several weights at once, such as those of q, k and v, with no copy that joins them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base import HALVES, runtime
from .parts import Batched, Composition, Loader, LowRank, Matrix

_MULTIPLES = 256, 64
"""Of the rows of all but the last matrix: the widest tile, or if transposed a block of K."""
_LONG_K = 8192
"""Beyond it, larger tiles under split-K beat a wave of small ones."""


class Stack(NamedTuple):
    """What follows the first matrix. Of two, the second also stands for the third."""

    second: Matrix = Matrix()
    third: Matrix = Matrix()
    first_rows: int = 0
    second_rows: int = 0
    third_rows: int = 0


@dataclass(frozen=True)
class StackedLoader(Loader):
    """B is two or three matrices, one above the other: along N, or along K if it is transposed."""

    can_split = False

    stack: Stack = runtime(Stack())

    def usable(self, tiles: tuple[str, ...]) -> tuple[str, ...]:
        extra = ("128x192p",) if self.transposed else ()
        return tuple(tile for tile in tiles if tile in ("128x256", "128x128p", "64x128p", *extra))

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and self.dtype in HALVES
        gemm.require(is_dense and gemm.b is self, "a stack is the B of one 16-bit GEMM")


@dataclass(frozen=True)
class StackedLowRank(LowRank):
    """Each matrix of a stack along N has its own `b`, and its own `rank` columns of `a`."""

    stack: Stack = runtime(Stack())
    total_rank: int = runtime(0)

    def check(self, gemm: Composition) -> None:
        super().check(gemm)
        is_stacked = isinstance(gemm.b, StackedLoader) and not gemm.b.transposed
        gemm.require(is_stacked, "its matrices follow those of a stack along N")


def prefers_stack(m: int, rows: Sequence[int], columns: int, transposed: bool, sms: int) -> bool:
    """For `m` rows of A, on matrices of so many rows each. Without split-K, it must fill a wave."""
    is_whole = len(rows) > 1 and not any(size % _MULTIPLES[transposed] for size in rows[:-1])
    n, k = (columns, sum(rows)) if transposed else (sum(rows), columns)
    tile = 64 * 128 if k <= _LONG_K else 128 * 128
    return is_whole and min(*rows, columns) > 0 and m >= 64 and 4 * m * n >= 3 * tile * sms
