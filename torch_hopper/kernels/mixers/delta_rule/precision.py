"""bf16 operands in one part, or in two: the rounded value, and what rounding leaves."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from ...common import ptx
from ...common.dsl import Value, either
from ...common.mma import Accumulator, Left, PackedTile, SharedMatrix
from ...common.register_tiles import RegisterTile
from ...common.shared import Tile


def operand(tile: Tile) -> SharedMatrix:
    return SharedMatrix(tile, "bfloat16")


def transposed(parts: Sequence[SharedMatrix]) -> list[SharedMatrix]:
    return [part.T for part in parts]


def in_parts(tile: RegisterTile, is_precise: bool) -> list[PackedTile]:
    words: list[list[Value]] = [[] for _ in range(1 + is_precise)]
    for pair in zip(tile.values[::2], tile.values[1::2], strict=True):
        words[0] += ptx.pack(pair, "bfloat16")
        if is_precise:  # pair by pair, which takes the fewest registers
            rounded = ptx.unpack(words[0][-1:], "bfloat16")
            words[1] += ptx.pack(list(map(operator.sub, pair, rounded)), "bfloat16")
    return list(map(packed, words))


def packed(words: Sequence[Value]) -> PackedTile:
    tile = PackedTile(4 * len(words), "bfloat16")
    tile.set(words)
    return tile


def widened(parts: Sequence[PackedTile]) -> RegisterTile:
    first, *rest = (RegisterTile(ptx.unpack(part.get(), part.dtype)) for part in parts)
    return sum(rest, first)


def start_product(
    total: Accumulator, left: Sequence[Left], right: Sequence[SharedMatrix], accumulate: bool = True
) -> int:
    """Leaves out the product of the two remainders. Returns the number of groups of MMAs."""
    products = [*((part, right[0]) for part in left), *((left[0], part) for part in right[1:])]
    for index, product in enumerate(products):
        total.start(*product, accumulate=accumulate or index > 0)
    return len(products)


def in_either_precision(is_precise: Value, work: Callable[[bool], None]) -> None:
    """No MMA may be running."""
    either(is_precise, partial(work, True), partial(work, False))
