"""Two layers in one kernel, as CUTLASS's back-to-back GEMM has them."""

from dataclasses import dataclass
from types import MappingProxyType

from ..base import HALVES, runtime
from .parts import Activation, Batched, Composition, Matrix, Output

COLUMNS = 64, 128, 256
_MOST_WEIGHTS = 2**18
"""Each tile reads them all. With more, the hidden tensor is the smallest part of the traffic."""


def tile_columns(in_features: int, hidden: int, halves: int, out_features: int) -> int:
    """Of the tile that holds a row's whole hidden width. 0 if the layers should run apart."""
    for width in COLUMNS:
        if hidden <= width and halves * width in COLUMNS:
            is_small = width * (halves * in_features + out_features) <= _MOST_WEIGHTS
            return halves * width if is_small else 0
    return 0


@dataclass(frozen=True)
class SecondLayer(Output):
    """Multiplies each tile by `weight.T`, adds the bias, and stores `width` columns."""

    choices = MappingProxyType({"dtype": HALVES, "columns": COLUMNS})
    takes_whole_rows = reads_overhang = True

    columns: int
    """Of the first layer's tile."""
    weight: Matrix = runtime(Matrix())
    bias: Matrix = runtime(Matrix())
    is_float32: int = runtime(0)
    width: int = runtime(0)

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and gemm.a.dtype == self.dtype
        is_activated = any(isinstance(step, Activation) for step in gemm.epilogue)
        gemm.require(is_dense and is_activated, "it follows the activation of a 16-bit layer")
        gemm.require(self.columns >= 64 * gemm.b.halves, "the hidden width is whole blocks of K")

    def usable(self, tiles: tuple[str, ...]) -> tuple[str, ...]:
        return (f"128x{self.columns}",)
