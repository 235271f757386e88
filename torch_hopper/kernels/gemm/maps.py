"""The TMA descriptors of a product.

All have four dimensions: dense, strided, and two outer ones.
"""

from typing import NamedTuple

from cutlass import Int64
from cutlass.experimental.cuda import TensorMap

from ...specs.base import ITEM_BYTES
from ...specs.gemm import Fusion, Gemm, Matrix, Problem, Raster
from ..common import ptx, tma
from ..common.control import Value, select
from ..common.segments import FAR, WRAP
from ..common.shared import Tile, panel_columns
from .schedule import Work


class Maps(NamedTuple):
    """As addresses, on the device."""

    a: Value
    b: Value
    out: Value
    extra: Value
    """C or the residual; with an activation, where its input is saved."""


def operand_tile(address: Value, size: int, transposed: bool) -> Tile:
    return Tile(address, 64, size) if transposed else Tile(address, size, 64)


def out_panel(spec: Gemm) -> int:
    """The columns of one box of the output."""
    width = spec.tiling.columns // (1 + spec.is_gated)
    return 32 if ITEM_BYTES[spec.out_dtype] == 4 else panel_columns(width)


def _describe(
    matrix: Matrix, extents: tuple[Value, Value, Value], box: tuple[int, int], ragged: bool = False
) -> TensorMap:
    """The dense extent and the box's width count 16-bit units, whatever the dtype."""
    stride, batch_stride = Int64(matrix.stride) >> 1, Int64(matrix.batch_stride) >> 1
    if ragged:
        sizes, strides = [extents[0], FAR, extents[1] + 1, FAR + 1], [stride, stride, WRAP - stride]
    else:
        sizes, strides = [*extents, 1], [stride, batch_stride, Int64(0)]
    return tma.tile_map(matrix.address, sizes, strides, *box)


def describe_all(
    spec: Gemm, matrices: list[Matrix], problem: Problem, raster: Raster, fusion: Fusion
) -> list[TensorMap]:
    """Operands load in two halves, so that each block of a pair can send one to both."""
    (a, b, out, extra), (m, n, k, batches), tiling = matrices, problem, spec.tiling
    depth = k if ITEM_BYTES[spec.a_dtype] == 2 else ptx.ceil_div(k, 2)
    halves = 2 if spec.is_gated else batches

    def operand(
        matrix: Matrix, size: Value, count: Value, tile: int, transposed: bool
    ) -> TensorMap:
        shape = operand_tile(0, tile, transposed)
        extents = (size, depth, count) if transposed else (depth, size, count)
        return _describe(
            matrix, extents, (shape.rows // 2, shape.columns), spec.grouping == "depth"
        )

    units = ITEM_BYTES[spec.out_dtype] // 2
    box = 16, out_panel(spec) * units
    extra = extra._replace(address=select(extra.address != 0, extra.address, out.address))
    parts = batches * raster.splits
    if spec.gradient_of != "none":
        parts = spec.gradient_parts
        extra_map = _describe(extra, (n, m, parts - 1), box)
    elif spec.activation == "none":
        width = select(fusion.addend_is_float32 != 0, 2 * n, n)
        extra_map = _describe(extra, (width, m, batches), (tiling.rows, 64))
    else:
        extra_map = _describe(extra, (n * units, m, halves), box)
    return [
        operand(a, m, batches, tiling.rows, spec.a_transposed),
        operand(b, n, halves, tiling.columns, spec.b_transposed),
        _describe(out, (n * units, m, parts), box, spec.grouping == "rows"),
        extra_map,
    ]


def outer_coordinates(spec: Gemm, work: Work, is_a: bool) -> list[Value]:
    """Of an operand."""
    if spec.grouping == "depth":
        return [work.end, FAR]
    has_batches = spec.grouping == "none" or (spec.grouping == "rows" and not is_a)
    return [work.batch if has_batches else 0, 0]


def out_coordinates(spec: Gemm, work: Work, row: Value, splits: Value) -> list[Value]:
    """All but the column, for the tile's `row`."""
    if spec.grouping == "rows":
        return [work.row + row + (FAR - work.end), work.end, FAR]
    return [work.row + row, 0 if spec.grouping == "list" else work.batch * splits + work.split, 0]
