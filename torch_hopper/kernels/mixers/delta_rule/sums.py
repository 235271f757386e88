"""Sums along the tokens of a chunk, which are the columns of its tiles, and across its channels."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from ...common import ptx
from ...common.dsl import Float32, Value, select
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, where
from ...common.wgmma import row_of, row_values, warp_mma

_NOTHING = -0.0  # the compiler drops x + -0.0, but not x + 0.0


def running(values: Sequence[Value], lanes: int) -> tuple[list[Value], list[Value]]:
    """For each value, the sums of all before it and of all after it.

    The values lie in pairs, which go round `lanes` neighbouring lanes.
    """
    pairs = list(zip(values[::2], values[1::2], strict=True))
    across = [_across_lanes(first + second, lanes) for first, second in pairs]
    totals, befores, afters = [total for *_, total in across], [], []
    earlier = accumulate(totals[:-1], initial=Float32(_NOTHING))
    later = reversed(list(accumulate(totals[:0:-1], initial=Float32(_NOTHING))))
    for pair, (before, after, _), head, tail in zip(pairs, across, earlier, later, strict=True):
        before, after = head + before, after + tail
        befores += [before, before + pair[0]]
        afters += [after + pair[1], after]
    return befores, afters


def _across_lanes(total: Value, lanes: int) -> tuple[Value, Value, Value]:
    """The sums of the lanes before this one, of those after it, and of all."""
    before = after = Float32(_NOTHING)
    for distance in ptx.lane_distances(1, lanes):
        other, is_upper = ptx.shuffle(total, distance, "bfly"), ptx.lane_index() & distance != 0
        before = select(is_upper, before + other, before)
        after = select(is_upper, after, after + other)
        total = total + other
    return before, after, total


def along_rows(tile: RegisterTile) -> tuple[RegisterTile, RegisterTile]:
    """`running` on each row."""
    rows = [running(row_values(tile.values, row), 4) for row in range(2)]

    def joined(side: int) -> RegisterTile:
        values = [iter(row[side]) for row in rows]
        return RegisterTile(next(values[row_of(index)]) for index in range(len(tile.values)))

    return joined(0), joined(1)


def column_sums(tile: RegisterTile) -> list[Value]:
    """Over this warp's rows of 64 columns. Lane i gets those of columns 2 i and 2 i + 1."""
    sums = list(map(operator.add, row_values(tile.values, 0), row_values(tile.values, 1)))
    for distance in (16, 8, 4):
        is_upper, half = ptx.lane_index() & distance != 0, len(sums) // 2
        sums = [
            select(is_upper, upper, lower)
            + ptx.shuffle(select(is_upper, lower, upper), distance, "bfly")
            for lower, upper in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums


def local_products(rows: Sequence[Value], columns: Sequence[Value], dtype: str) -> RegisterTile:
    """Of a warp's packed rows of two tiles: each with those of the other in its block of eight."""
    totals = [[Float32(0)] * 4] * 2
    for first in range(0, len(rows), 4):
        for block in range(2):
            operands = rows[first : first + 4], columns[first + block : first + 4 : 2]
            totals[block] = warp_mma(totals[block], *operands, dtype, dtype)
    return RegisterTile(totals[0][:2] + totals[1][2:])


def is_local_diagonal() -> RegisterTile:
    return PerRow([ptx.lane_index() >> 2] * 2) == PerColumn.indices(8)


def local_diagonal(products: RegisterTile) -> PerRow:
    return where(is_local_diagonal(), products, 0.0).reduce_rows()


def summed(address: Value, words: int, count: int, stride: int) -> list[Value]:
    """Of `count` vectors of fp32 in shared memory."""
    offsets = range(0, count * stride, stride)
    vectors = [ptx.load("shared", address, Float32, words, offset=offset) for offset in offsets]
    return [sum(rest, first) for first, *rest in zip(*vectors, strict=True)]
