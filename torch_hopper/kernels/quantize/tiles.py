"""Quantises a matrix, and its transpose from the same read.

Its block scales follow DeepSeek-V3 (arXiv:2412.19437, section 3.3).

A CTA takes a tile of 128 x 128, and a thread 8 x 8 of it. Eight lanes lie side by side and four
above each other, so stores fill whole sectors in both directions without passing through shared
memory. Scales of a whole row or tensor take two launches: one finds the amax, one applies it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeVar

from ...specs.base import HALVES, ITEM_BYTES
from ...specs.quantize.kernels import LARGEST, SMALLEST_SCALE, THREADS, TILE, Quantize, Side
from ..common import ptx
from ..common.dsl import (
    Boolean,
    Float32,
    Int32,
    Int64,
    Value,
    Var,
    cta_count,
    cta_index,
    instruction,
    maximum,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers
from .changes import Digest

_ENTRY_BYTES = 2048
_Spec = TypeVar("_Spec", bound=Quantize)


class Tiles(Kernel[_Spec]):
    shared_bytes = _ENTRY_BYTES

    @property
    def tiles_across(self) -> Value:
        return ptx.ceil_div(self.spec.columns, TILE)

    def launch(self) -> Launch:
        grid = ptx.ceil_div(self.spec.rows, TILE) * self.tiles_across, self.spec.batches, 1
        return Launch(grid, THREADS, self.shared_bytes, ctas_per_sm=2)

    def load(
        self, matrix: Value, stride: Value, row: Value, column: Value, exists: Value
    ) -> list[Value]:
        """The words of 8 elements, or zeros."""
        size = ITEM_BYTES[self.spec.dtype]
        address, exists = (
            ptx.advanced(matrix, (row, stride), (column, size)),
            exists & (row < self.spec.rows),
        )
        return [
            w
            for at in range(0, 8 * size, 16)
            for w in ptx.load("global", address, Int32, 4, exists, at)
        ]

    def _piece(self, source: Value, row: Value) -> Value:
        """Where row 0 would be of the matrix that has this row."""
        spec = self.spec
        for later in (spec.second, spec.third):
            origin = ptx.advanced(later.address, (-later.first_row, spec.source_stride))
            source = select((later.address != 0) & (row >= later.first_row), origin, source)
        return source

    def vectors(self, source: Value, row: Value, column: Value) -> list[list[Value]]:
        """This thread's 8 rows of 8, as words."""
        spec, source = self.spec, self._piece(source, row)
        exists = column < spec.columns
        return [self.load(source, spec.source_stride, row + i, column, exists) for i in range(8)]

    def unpacked(self, words: list[Value]) -> list[Value]:
        return ptx.unpack(words, self.spec.dtype)

    def _normalised(self, vectors: list[list[Value]], row: Value, column: Value) -> Iterator[Value]:
        """Rounded, as the norm's own kernel would store them."""
        spec, (row_scales, weight, offset) = self.spec, self.spec.normalisation
        words, first = (
            self.load(weight, 0, 0, column, column < spec.columns),
            ptx.advanced(row_scales, (row, 4)),
        )
        scales = [
            ptx.load("global", first, Float32, 1, row + i < spec.rows, 4 * i)[0] for i in range(8)
        ]
        weights = [x + offset for x in self.unpacked(words)]
        for vector, scale in zip(vectors, scales, strict=True):
            pairs = zip(self.unpacked(vector), weights, strict=True)
            yield from ptx.pack([x * scale * w for x, w in pairs], spec.dtype)

    def inputs(self, source: Value, row: Value, column: Value) -> list[Value]:
        """The addresses that an element is made from."""
        steps = (row, self.spec.source_stride), (column, ITEM_BYTES[self.spec.dtype])
        return [ptx.advanced(self._piece(source, row), *steps)]

    def _prefetch(self, source: Value, cta: Value) -> None:
        """That keeps the memory busy while CTAs compute. A thread takes half a row of the tile."""
        spec, thread = self.spec, thread_index()
        tile = ptx.unsigned_divmod(cta, self.tiles_across)
        row, column = TILE * tile[0] + (thread >> 1), TILE * tile[1] + TILE // 2 * (thread & 1)
        with when((row < spec.rows) & (column < spec.columns)):
            for address in self.inputs(source, row, column):
                for offset in range(0, TILE // 2 * ITEM_BYTES[spec.dtype], 128):
                    instruction(f"prefetch.global.L2 [$0+{offset}];", address)

    def run(self, maps: Maps) -> None:
        spec, thread, cta, batch = self.spec, thread_index(), cta_index(), cta_index(1)
        if spec.has_amax:  # backwards, as the end of the tensor is still in the L2
            cta, batch = cta_count() - 1 - cta, spec.batches - 1 - batch
        self.arena = Arena(size=self.shared_bytes)
        self._entries = self.arena.take(_ENTRY_BYTES)
        self._sides = _of_batch(spec.plain, batch), _of_batch(spec.transposed, batch)
        source = ptx.advanced(spec.source, (batch, spec.source_batch_stride))
        tile = ptx.unsigned_divmod(cta, self.tiles_across)
        self._within = (thread >> 6) * 32 + (thread & 24), (thread & 32) * 2 + (thread & 7) * 8
        await_earlier_kernels()
        digest = Digest(spec.digests, spec.ahead) if spec.is_one_pass else None
        vectors = self.vectors(source, *self._corner(tile))
        self._prefetch(source, maximum(cta - spec.ahead, 0) if spec.has_amax else cta + spec.ahead)
        if digest is None:
            return self.quantize(list(map(self.unpacked, vectors)), tile)
        words, is_due = Registers(8 * len(vectors[0]), Int32(0)), Var(Boolean(True))
        words.set(chain(*vectors))
        if spec.dtype in HALVES:
            with when(spec.normalisation.row_scales != 0):
                words.set(self._normalised(vectors, *self._corner(tile)))
        with when(spec.digests != 0):
            is_due.set(digest.changes_with(words.get()))
        with when(is_due.get()):
            values = self.unpacked(words.get())
            self.quantize([values[first : first + 8] for first in range(0, 64, 8)], tile)

    def _corner(self, tile: Sequence[Value]) -> list[Value]:
        """This thread's first row and column."""
        return [TILE * index + offset for index, offset in zip(tile, self._within, strict=True)]

    def quantize(self, rows: list[list[Value]], tile: Sequence[Value]) -> None:
        spec, thread, sides, within = self.spec, thread_index(), self._sides, self._within
        shape, (row, column) = (spec.rows, spec.columns), self._corner(tile)
        lines = rows, list(map(list, zip(*rows, strict=True)))

        # Entry 128 * side + i is the amax of the tile's row or column i.
        entries, side = self._entries, thread >> 7
        output = Side(*(select(side == 0, *pair) for pair in zip(*sides, strict=True)))
        along, across = (select(side == 0, tile[i], tile[1 - i]) for i in (0, 1))
        line, shares = TILE * along + (thread & (TILE - 1)), output.rows_share_scale
        exists = (line < select(side == 0, *shape)) & (output.scales != 0)
        amax_address = output.amax + Int64(select(shares != 0, 0, line)) * 4
        if spec.has_amax:
            amax = ptx.load("global", amax_address, Float32, guard=exists)[0]
        else:
            amax = _tile_amax(entries, lines, within, sides, shares)
        is_spokesman = exists & ((shares == 0) | (thread & (TILE - 1) == 0))
        if spec.out_dtype == "none":
            instruction(
                "@$2 red.global.max.s32 [$0], $1;", amax_address, ptx.as_bits(amax), is_spokesman
            )
            return

        scale = scale_for(amax, spec.out_dtype)
        index = Int64(select(shares != 0, along, line)) * Int64(output.scale_stride) + Int64(
            across
        ) * Int64(output.scale_block_stride)
        ptx.store(
            "global",
            output.scales + 4 * index,
            [scale],
            is_spokesman & (across == 0) if spec.has_amax else is_spokesman,
        )
        ptx.store("shared", entries + 4 * thread, [ptx.reciprocal(scale)])
        ptx.sync_threads()
        for index, (target, place) in enumerate(
            zip(sides, ((row, column), (column, row)), strict=True)
        ):
            with when((target.data != 0) & (place[1] < shape[1 - index])):
                factors = entries + 4 * (TILE * index + within[index])
                for i, values in enumerate(lines[index]):
                    factor = ptx.load("shared", factors, Float32, offset=4 * i)[0]
                    address = target.data + Int64(place[0] + i) * target.stride + Int64(place[1])
                    words = ptx.pack([value * factor for value in values], spec.out_dtype)
                    ptx.store("global", address, words, place[0] + i < shape[index])


def scale_for(amax: Value, dtype: str) -> Value:
    return ptx.fmax_nan(amax * (1 / LARGEST[dtype]), SMALLEST_SCALE)


def _of_batch(side: Side, batch: Value) -> Side:
    return side._replace(
        data=ptx.advanced(side.data, (batch, side.batch_stride)),
        scales=ptx.advanced(side.scales, (4 * batch, side.scale_batch_stride)),
        amax=ptx.advanced(side.amax, (4 * batch, side.amax_batch_stride)),
    )


def _larger(a: Value, b: Value) -> Value:
    return ptx.compute("max.NaN.xorsign.abs.f32", Float32, a, b)


def _tile_amax(entries: Value, lines: tuple, within: tuple, sides: tuple, shares: Value) -> Value:
    """This thread's entry. As integers, magnitudes keep their order, and NaN is the largest."""
    thread, shared = thread_index(), entries + 4 * THREADS
    for address in (entries + 4 * thread, shared):
        ptx.store("shared", address, [0])
    ptx.sync_threads()

    def contribute(address: Value, values: list[Value], distances: tuple[int, ...]) -> None:
        amax = ptx.tree_reduce(_larger, values)
        for distance in distances:
            amax = _larger(amax, ptx.shuffle(amax, distance, "bfly"))
        bits = ptx.as_bits(amax) & 0x7FFFFFFF
        instruction("@$2 red.shared.max.s32 [$0], $1;", address, bits, thread & sum(distances) == 0)

    with when(sides[0].rows_share_scale | sides[1].rows_share_scale != 0):
        contribute(shared, [value for row in lines[0] for value in row], (1, 2, 4, 8, 16))
    for side, distances in enumerate(((1, 2, 4), (8, 16))):
        with when((sides[side].rows_share_scale == 0) & (sides[side].scales != 0)):
            for i, values in enumerate(lines[side]):
                contribute(entries + 4 * (TILE * side + within[side] + i), values, distances)
    ptx.sync_threads()
    return ptx.load("shared", select(shares != 0, shared, entries + 4 * thread), Float32)[0]
