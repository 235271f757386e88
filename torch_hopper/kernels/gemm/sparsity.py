"""Prunes a 16-bit weight to two of each four elements, and spreads it out again.

A thread has one word of metadata: that of 16 columns, in two rows that are 8 apart.
"""

from collections.abc import Iterator

from ...specs.gemm.sparse import METADATA_ROWS, Densify, Sparsify
from ..common import ptx
from ..common.dsl import Int32, Value, maximum, minimum, select
from .elementwise import ElementwiseKernel, Place

_ANY_HALF = "float16"


def _pieces(spec: Sparsify, word: Place) -> Iterator[tuple[Value, Value, Value]]:
    """For each of the word's rows: where its elements and values lie, and whether it exists."""
    lane = word.column & 31
    column = 2 * (word.column - lane) + 16 * (lane & 3)
    for lower in (0, 8):
        row = METADATA_ROWS * word.row + (lane >> 2) + lower
        yield (
            Place(0, row, column).address(spec.dense, _ANY_HALF),
            Place(0, row, column >> 1).address(spec.values, _ANY_HALF),
            (row < spec.rows) & (column < spec.columns),
        )


def _largest_two(low: Value, high: Value) -> tuple[Value, Value]:
    """Their indices among the four elements of two words, in order. The first wins a tie."""
    elements = low, low >> 16, high, high >> 16
    a, b, c, d = ((bits & 0x7FFF) << 2 | 3 - index for index, bits in enumerate(elements))
    second = maximum(maximum(minimum(a, b), minimum(c, d)), minimum(maximum(a, b), maximum(c, d)))
    return (
        select(a >= second, 0, select(b >= second, Int32(1), 2)),
        select(d >= second, 3, select(c >= second, Int32(2), 1)),
    )


class SparsifyKernel(ElementwiseKernel[Sparsify]):
    vector = 1

    def compute(self, place: Place) -> None:
        metadata = Int32(0)
        for half, (dense, values, exists) in enumerate(_pieces(self.spec, place)):
            words = [x for at in (0, 16) for x in ptx.load("global", dense, Int32, 4, exists, at)]
            kept = []
            for group, pair in enumerate(zip(words[::2], words[1::2], strict=True)):
                first, second = _largest_two(*pair)
                selector = 0x1010 + 0x22 * first + 0x2200 * second
                kept.append(ptx.compute("prmt.b32", Int32, *pair, selector))
                metadata |= (first | second << 2) << 16 * half + 4 * group
            ptx.store("global", values, kept, exists)
        ptx.store("global", place.address(self.spec.out, "int32"), [metadata])


class DensifyKernel(ElementwiseKernel[Densify]):
    vector = 1

    def compute(self, place: Place) -> None:
        (metadata,) = ptx.load("global", place.address(self.spec.out, "int32"), Int32)
        for half, (dense, values, exists) in enumerate(_pieces(self.spec, place)):
            words: list[Value] = []
            for group, pair in enumerate(ptx.load("global", values, Int32, 4, exists)):
                first, second = (metadata >> 16 * half + 4 * group + at & 3 for at in (0, 2))
                a, b, c, d = (
                    select(first == i, pair & 0xFFFF, select(second == i, pair >> 16 & 0xFFFF, 0))
                    for i in range(4)
                )
                words += a | b << 16, c | d << 16
            for first in (0, 4):
                ptx.store("global", dense, words[first : first + 4], exists, 4 * first)
