"""Quantises a matrix, and its transpose from the same read.

A block takes a tile of 128 x 128, and a thread 8 x 8 of it. Eight lanes lie side by side and four
above each other, so stores fill whole sectors in both directions without passing through shared
memory. Scales of a whole row or tensor take two launches: one finds the peaks, one applies them.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.base import ITEM_BYTES
from ...specs.quantize import LARGEST, SMALLEST_SCALE, Quantize, Side
from ..common import ptx
from ..common.control import Value, select, when
from ..common.launch import (
    Strided,
    await_earlier_kernels,
    device,
    host,
    scalar_arguments,
    tensor_argument,
)
from ..common.shared import Arena

_TILE, _THREADS, _SHARED_BYTES = 128, 256, 2048


class Tiles:
    def __init__(self, spec: Quantize) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        """The padded matrix, its width, both sides, and whether rows share their scale."""
        return (
            tensor_argument(self.spec.dtype, 2),
            Int32(0),
            scalar_arguments(Side),
            scalar_arguments(Side),
            Int32(0),
        )

    @host
    def __call__(
        self,
        source: cute.Tensor,
        width: Int32,
        plain: tuple,
        transposed: tuple,
        shares: Int32,
        stream: Any,
    ) -> None:
        tiles = ptx.ceil_div(source.shape[0], _TILE) * ptx.ceil_div(source.shape[1], _TILE)
        self.quantize(
            Strided.of(source), (source.shape[0], width), (Side(*plain), Side(*transposed)), shares
        ).launch(
            grid=tiles,
            block=_THREADS,
            smem=_SHARED_BYTES,
            min_blocks_per_mp=2,
            preferred_smem_carveout=-1,  # the driver's choice, so that compiling asks no GPU
            stream=stream,
            use_pdl=True,
        )

    @device
    def quantize(self, source: Strided, shape: tuple, sides: tuple, shares: Int32) -> None:
        spec, thread, block = self.spec, ptx.thread_index(), cute.arch.block_idx()[0]
        if spec.has_peaks:  # backwards, as the end of the tensor is still in the L2
            block = cute.arch.grid_dim()[0] - 1 - block
        tile = ptx.unsigned_divmod(block, ptx.ceil_div(shape[1], _TILE))
        within = (thread >> 6) * 32 + (thread & 24), (thread & 32) * 2 + (thread & 7) * 8
        row, column = (_TILE * index + own for index, own in zip(tile, within, strict=True))
        await_earlier_kernels()
        size, vectors = ITEM_BYTES[spec.dtype], []
        for i in range(8):
            address, exists = (
                source.at(row + i) + Int64(column) * size,
                (row + i < shape[0]) & (column < shape[1]),
            )
            vectors.append(
                [
                    w
                    for at in range(0, 8 * size, 16)
                    for w in ptx.load("global", address, Int32, 4, exists, at)
                ]
            )
        rows = [ptx.unpack(words, spec.dtype) for words in vectors]
        lines = rows, list(map(list, zip(*rows, strict=True)))

        # Entry 128 * side + i is the peak of the tile's row or column i.
        peaks, side = Arena(size=_SHARED_BYTES).take(4 * (_THREADS + 1)), thread >> 7
        own = Side(*(select(side == 0, *pair) for pair in zip(*sides, strict=True)))
        along, across = (select(side == 0, tile[i], tile[1 - i]) for i in (0, 1))
        line = _TILE * along + (thread & (_TILE - 1))
        exists = (line < select(side == 0, *shape)) & (own.scales != 0)
        peak_address = own.peaks + Int64(select(shares != 0, 0, line)) * 4
        if spec.has_peaks:
            peak = ptx.load("global", peak_address, Float32, guard=exists)[0]
        else:
            peak = _tile_peak(peaks, lines, within, sides[1].scales != 0, shares)
        is_spokesman = exists & ((shares == 0) | (thread & (_TILE - 1) == 0))
        if spec.out_dtype == "none":
            ptx.instruction(
                "@$2 red.global.max.s32 [$0], $1;", peak_address, ptx.as_bits(peak), is_spokesman
            )
            return

        scale = ptx.compute(
            "max.NaN.f32", Float32, peak * (1 / LARGEST[spec.out_dtype]), Float32(SMALLEST_SCALE)
        )
        index = Int64(select(shares != 0, along, line)) * Int64(own.scale_stride) + Int64(
            across
        ) * Int64(own.scale_block_stride)
        ptx.store(
            "global",
            own.scales + 4 * index,
            [scale],
            is_spokesman & (across == 0) if spec.has_peaks else is_spokesman,
        )
        ptx.store("shared", peaks + 4 * thread, [ptx.reciprocal(scale)])
        ptx.instruction("bar.sync 0;")
        for index, (target, place) in enumerate(
            zip(sides, ((row, column), (column, row)), strict=True)
        ):
            with when((target.data != 0) & (place[1] < shape[1 - index])):
                factors = peaks + 4 * (_TILE * index + within[index])
                for i, values in enumerate(lines[index]):
                    factor = ptx.load("shared", factors, Float32, offset=4 * i)[0]
                    address = target.data + Int64(place[0] + i) * target.stride + Int64(place[1])
                    words = ptx.pack([value * factor for value in values], spec.out_dtype)
                    ptx.store("global", address, words, place[0] + i < shape[index])


def _larger(a: Value, b: Value) -> Value:
    return ptx.compute("max.NaN.xorsign.abs.f32", Float32, a, b)


def _tile_peak(
    peaks: Value, lines: tuple, within: tuple, has_columns: Value, shares: Value
) -> Value:
    """This thread's entry. As integers, magnitudes keep their order, and NaN is the largest."""
    thread, shared = ptx.thread_index(), peaks + 4 * _THREADS
    for address in (peaks + 4 * thread, shared):
        ptx.store("shared", address, [0])
    ptx.instruction("bar.sync 0;")

    def contribute(address: Value, values: list[Value], distances: tuple[int, ...]) -> None:
        peak = ptx.tree_reduce(_larger, values)
        for distance in distances:
            peak = _larger(peak, ptx.shuffle(peak, distance, "bfly"))
        bits = ptx.as_bits(peak) & 0x7FFFFFFF
        ptx.instruction(
            "@$2 red.shared.max.s32 [$0], $1;", address, bits, thread & sum(distances) == 0
        )

    with when(shares != 0):
        contribute(shared, [value for row in lines[0] for value in row], (1, 2, 4, 8, 16))
    for side, distances in enumerate(((1, 2, 4), (8, 16))):
        with when((shares == 0) & has_columns if side else shares == 0):
            for i, values in enumerate(lines[side]):
                contribute(peaks + 4 * (_TILE * side + within[side] + i), values, distances)
    ptx.instruction("bar.sync 0;")
    return ptx.load("shared", select(shares != 0, shared, peaks + 4 * thread), Float32)[0]
