"""Quantises 128 x 128 of a GEMM's results, which lie in shared memory as bf16.

A line is a row or a column, and has one scale block. A quad of lanes takes a line, each lane two
pieces of 16 elements. `ldmatrix` transposes the columns' pieces, and as its eight rows may lie
anywhere, each lane gets neighbours. Those rows are 16 apart, so the swizzle also counts the warp
that wrote them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...specs.base import FLOAT8
from ...specs.quantize.gemms import PIECE
from ...specs.quantize.kernels import TILE, Side
from ..common import ptx
from ..common.dsl import Int32, Value, instruction, maximum, select
from .tiles import scale_for

PITCH, STAGED = 128, "bfloat16"
"""A panel has 64 columns."""
Lines = list[list[Value]]
"""The words of this lane's pieces of each of its lines, which are 8 apart."""


def _address(panel: Value, row: Value, vector: Value) -> Value:
    return panel + row * PITCH + ((vector ^ row & 7 ^ row >> 3 & 6) << 4)


def write_rows(panel: Value, first_row: Value, words: Sequence[Value]) -> None:
    """A warp's 16 rows of a panel, from packed accumulators."""
    lane, text = (
        ptx.lane_index(),
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};",
    )
    first = _address(panel, first_row + (lane & 15), lane >> 4)
    for block in range(4):
        instruction(text, first ^ 32 * block, *words[4 * block : 4 * block + 4])


def read_rows(panels: Sequence[Value], first: Value, count: int) -> Lines:
    """`first` is a multiple of 16."""
    lane = ptx.lane_index()
    return [
        [
            word
            for panel in panels
            for vector in (0, 1)
            for word in ptx.load(
                "shared",
                _address(panel, first + 8 * line + (lane >> 2), 2 * (lane & 3) + vector),
                Int32,
                4,
            )
        ]
        for line in range(count)
    ]


def read_columns(panels: Sequence[Value], first: Value, count: int) -> Lines:
    """They lie in one panel."""
    lane, panel = ptx.lane_index(), select(first < TILE // 2, *panels)
    text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0, $1, $2, $3}}, [$4+{}];"
    row = 8 * (lane & 6) + 2 * (lane >> 3) + (lane & 1)
    starts = (_address(panel, row, (first >> 3 & 7) + line) for line in range(count))
    return [
        [
            word
            for below in (0, 8, 64, 72)
            for word in instruction(text.format(below * PITCH), start, outputs=[Int32] * 4)
        ]
        for start in starts
    ]


def amax_bits(words: Sequence[Value]) -> Value:
    """Of this lane's, as fp32. As integers, magnitudes keep their order, and NaN is the largest."""
    pair = ptx.tree_reduce(lambda *x: ptx.compute("max.NaN.xorsign.abs.bf16x2", Int32, *x), words)
    return maximum(pair << 16 & 0x7FFF0000, pair & 0x7FFF0000)


class Place(NamedTuple):
    """Of a warp's lines in one side."""

    line: Value
    lines: Value
    """How many exist."""
    element: Value
    length: Value


def store_lines(side: Side, place: Place, lines: Lines, shared_amax: Value = None) -> None:
    """With `shared_amax`, all lines of the tile have one scale."""
    lane, dtype = ptx.lane_index(), FLOAT8[0]
    if shared_amax is None:
        amaxes = list(map(amax_bits, lines))
        for distance in (1, 2):
            amaxes = [maximum(x, ptx.shuffle(x, distance, "bfly")) for x in amaxes]
    else:
        amaxes = [shared_amax] * len(lines)
    first, element = place.line + (lane >> 2), place.element + PIECE * (lane & 3)
    scales = ptx.advanced(side.scales, (place.element >> 7, 4 * side.scale_block_stride))
    for index, (words, amax) in enumerate(zip(lines, amaxes, strict=True)):
        line, scale = first + 8 * index, scale_for(ptx.as_float(amax), dtype)
        factor, exists = ptx.reciprocal(scale), line < place.lines
        address = ptx.advanced(side.data, (line, side.stride), (element, 1))
        for at, piece in ((0, words[:8]), (TILE // 2, words[8:])):
            packed = ptx.pack([x * factor for x in ptx.unpack(piece, STAGED)], dtype)
            ptx.store("global", address, packed, exists & (element + at < place.length), at)
        is_first = exists & (lane & 3 == 0) & (place.element < place.length)
        if shared_amax is not None:
            line, is_first = line >> 7, is_first & (line & (TILE - 1) == 0)
        ptx.store("global", ptx.advanced(scales, (line, 4 * side.scale_stride)), [scale], is_first)
