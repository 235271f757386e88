"""Sums and products along the tokens of a chunk, which are the columns of its tiles."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from ...common import ptx
from ...common.dsl import Float32, Value, select
from ...common.register_tiles import Combine, RegisterTile
from ...common.wgmma import row_of, row_values

_NEUTRAL = {operator.add: -0.0, operator.mul: 1.0}  # the compiler drops x + -0.0, but not x + 0.0


def running(
    combine: Combine, values: Sequence[Value], size: int, lanes: int
) -> tuple[list[Value], list[Value]]:
    """For each value, all before it and all after it in its block of `size`, combined.

    The values lie in pairs, which go round `lanes` neighbouring lanes.
    """
    neutral = Float32(_NEUTRAL[combine])
    if size == 1:
        return [neutral] * len(values), [neutral] * len(values)
    befores, afters = [], []
    count = max(size // lanes, 2)
    for block in (values[first : first + count] for first in range(0, len(values), count)):
        pairs = list(zip(block[::2], block[1::2], strict=True))
        across = [_across_lanes(combine, combine(*pair), min(size // 2, lanes)) for pair in pairs]
        totals = [total for *_, total in across]
        earlier = accumulate(totals[:-1], combine, initial=neutral)
        later = reversed(list(accumulate(totals[:0:-1], combine, initial=neutral)))
        for pair, (before, after, _), head, tail in zip(pairs, across, earlier, later, strict=True):
            before, after = combine(head, before), combine(after, tail)
            befores += [before, combine(before, pair[0])]
            afters += [combine(after, pair[1]), after]
    return befores, afters


def _across_lanes(combine: Combine, total: Value, lanes: int) -> tuple[Value, Value, Value]:
    """The values of the lanes before this one, of those after it, and of all."""
    before = after = Float32(_NEUTRAL[combine])
    for distance in ptx.lane_distances(1, lanes):
        other, is_upper = ptx.shuffle(total, distance, "bfly"), ptx.lane_index() & distance != 0
        before = select(is_upper, combine(before, other), before)
        after = select(is_upper, after, combine(after, other))
        total = combine(total, other)
    return before, after, total


def along_rows(
    combine: Combine, tile: RegisterTile, size: int
) -> tuple[RegisterTile, RegisterTile]:
    """`running` on each row."""
    rows = [running(combine, row_values(tile.values, row), size, 4) for row in range(2)]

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


def summed(address: Value, words: int, count: int, stride: int) -> list[Value]:
    """Of `count` vectors of fp32 in shared memory."""
    offsets = range(0, count * stride, stride)
    vectors = [ptx.load("shared", address, Float32, words, offset=offset) for offset in offsets]
    return [sum(rest, first) for first, *rest in zip(*vectors, strict=True)]
