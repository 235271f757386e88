"""The two memory-bound kernels around the backward. A warp takes 16 queries of one head."""

import operator
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import CHUNK_ROWS, AttentionDelta, AttentionRounding
from ..common import ptx
from ..common.control import Value, Var, loop, repeat_while, select, when
from ..common.launch import Strided, device, host, tensor_argument
from .query_gradient import first_chunk
from .sequences import Extent

_WARPS = 4


def _launch(kernel: Any, grid: tuple[Value, Value, Value], stream: Any) -> None:
    blocks = ptx.ceil_div(grid[0] * grid[1] * grid[2], _WARPS)
    kernel.launch(grid=blocks, block=32 * _WARPS, stream=stream)


def _locate(grid: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
    """This warp's batch, chunk and head. Neighbours take neighbouring heads."""
    rest, head = ptx.unsigned_divmod(cute.arch.block_idx()[0] * _WARPS + ptx.warp_index(), grid[2])
    return *ptx.unsigned_divmod(rest, grid[1]), head


class Delta:
    """Also clears the fp32 copy of dQ, which has `chunks` chunks a head, where there is one."""

    def __init__(self, spec: AttentionDelta) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        rows = [tensor_argument(self.spec.dtype, 4) for _ in ("grad_out", "out")]
        statistics = [tensor_argument("float32", 3, alignment=4) for _ in ("lse", "delta")]
        return *rows, *statistics, Int64(0), Int64(0), Int32(0), Int32(0)

    @host
    def __call__(
        self,
        grad_out: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        delta: cute.Tensor,
        grad_lse: Int64,
        copy: Int64,
        chunks: Int32,
        chunk_bytes: Int32,
        stream: Any,
    ) -> None:
        """`grad_lse`, where it is not 0, is the address of a tensor laid out as `delta` is."""
        batches, length, heads, width = out.shape
        grid = batches, chunks, heads
        tensors = tuple(map(Strided.of, (grad_out, out, lse, delta)))
        _launch(self.fmha_delta(tensors, grad_lse, copy, chunk_bytes, grid, length, width), grid, stream)

    @device
    def fmha_delta(
        self,
        tensors: tuple,
        grad_lse: Int64,
        copy: Int64,
        chunk_bytes: Int32,
        grid: tuple,
        length: Int32,
        width: Int32,
    ) -> None:
        grad_out, out, lse, delta = tensors
        batch, chunk, head = _locate(grid)
        lane = ptx.lane_index()
        with when(batch < grid[0]):
            # Eight lanes share a row, and lane i of the eight finishes the i-th of their four rows.
            first_row = chunk * CHUNK_ROWS + (lane >> 3)
            own_row = first_row + 4 * (lane & 7)
            finishes = (lane & 7 < 4) & (own_row < length)
            offset = Int64(own_row) * 4
            own_lse = ptx.load("global", lse.at(batch, head) + offset, Float32, guard=finishes)[0]
            target = delta.at(batch, head) + offset
            source = grad_lse + (target - delta.address)
            own_grad_lse = ptx.load("global", source, Float32, guard=finishes & (grad_lse != 0))[0]

            def read(tensor: Strided, row: Value) -> list[Value]:
                words = []
                for first in range(0, self.spec.value_dim, 64):
                    column = first + 8 * (lane & 7)
                    address = tensor.at(batch, row, head) + Int64(2 * column)
                    words += ptx.load("global", address, Int32, 4, (row < length) & (column < width))
                return words

            pairs = [[read(t, first_row + 4 * i) for t in (grad_out, out)] for i in range(4)]
            start = copy + Int64((batch * grid[2] + head) * grid[1] + chunk) * Int64(chunk_bytes)
            for byte in loop(16 * lane, chunk_bytes, 512):
                ptx.store("global", start + Int64(byte), [0] * 4)
            own_dot = Float32(0)
            for index, pair in enumerate(pairs):
                products = map(operator.mul, *(ptx.unpack(words, self.spec.dtype) for words in pair))
                dot = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, list(products)), 8)
                own_dot = select(lane & 7 == index, dot, own_dot)
            # The gradients that arrive for a query that sees nothing may be NaN.
            result = select(own_lse == float("-inf"), 0.0, own_dot - own_grad_lse)
            ptx.store("global", target, [result], finishes)


class Rounding:
    def __init__(self, spec: AttentionRounding) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        tensors = tensor_argument("float32", 4), tensor_argument(self.spec.dtype, 4)
        return *tensors, Int64(0), Int32(0), Float32(0)

    @host
    def __call__(
        self,
        copy: cute.Tensor,
        grad_q: cute.Tensor,
        bounds: Int64,
        sequences: Int32,
        scale: Float32,
        stream: Any,
    ) -> None:
        batches, length, heads, width = grad_q.shape
        grid, extent = (batches, copy.shape[2], heads), Extent(length, bounds, sequences)
        kernel = self.fmha_rounding(Strided.of(copy), Strided.of(grad_q), grid, extent, width, scale)
        _launch(kernel, grid, stream)

    @device
    def fmha_rounding(
        self, copy: Strided, grad_q: Strided, grid: tuple, extent: Extent, width: Int32, scale: Float32
    ) -> None:
        batch, chunk, head = _locate(grid)
        pieces = self.spec.head_dim // 8
        with when(batch < grid[0]):
            # A lane takes the registers of four lanes: eight columns of two rows.
            places = [ptx.unsigned_divmod(ptx.lane_index() + i, pieces) for i in range(0, 8 * pieces, 32)]
            source = copy.at(batch, head, chunk)
            quads = [
                [ptx.load("global", source + Int64(512 * piece + 64 * row + 16 * i), Float32, 4) for i in range(4)]
                for row, piece in places
            ]
            first_row, end = _chunk_rows(extent, chunk)
            for (row, piece), quad in zip(places, quads, strict=True):
                for half in range(2):
                    values = [x * scale for four in quad for x in four[2 * half : 2 * half + 2]]
                    target_row = first_row + row + 8 * half
                    address = grad_q.at(batch, target_row, head) + Int64(16 * piece)
                    exists = (target_row < end) & (8 * piece < width)
                    ptx.store("global", address, ptx.pack(values, self.spec.dtype), exists)


def _chunk_rows(extent: Extent, chunk: Value) -> tuple[Value, Value]:
    """The chunk's first row in the tensor, and the end of its segment."""
    first_row, end = Var(chunk * CHUNK_ROWS), Var(extent.length)
    with when(extent.packed):
        low, high = Var(Int32(0)), Var(extent.segments)
        with repeat_while(lambda: high.get() - low.get() > 1):
            middle = (low.get() + high.get()) >> 1
            is_reached = first_chunk(extent.origin(middle), middle) <= chunk
            low.set(select(is_reached, middle, low.get()))
            high.set(select(is_reached, high.get(), middle))
        origin, length = extent.segment(low.get())
        first_row.set(origin + (chunk - first_chunk(origin, low.get())) * CHUNK_ROWS)
        end.set(origin + length)
    return first_row.get(), end.get()
