"""The two memory-bound kernels around the one-pass backward.

A warp takes 16 queries of one head.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import CHUNK_ROWS, AttentionDelta, AttentionRounding
from ..common import ptx
from ..common.control import Value, Var, repeat_while, select, when
from ..common.launch import Strided, await_earlier_kernels, device, host, tensor_argument
from ..common.segments import Extent
from .delta import DeltaTensors, delta_arguments
from .query_gradient import first_chunk

_WARPS = 4


def _launch(kernel: Any, grid: tuple[Value, Value, Value], stream: Any) -> None:
    blocks = ptx.ceil_div(grid[0] * grid[1] * grid[2], _WARPS)
    kernel.launch(grid=blocks, block=32 * _WARPS, stream=stream, use_pdl=True)


def _locate(grid: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
    """This warp's batch, chunk and head. Neighbours take neighbouring heads."""
    await_earlier_kernels()
    rest, head = ptx.unsigned_divmod(cute.arch.block_idx()[0] * _WARPS + ptx.warp_index(), grid[2])
    return *ptx.unsigned_divmod(rest, grid[1]), head


class Delta:
    """Also clears the fp32 copy of dQ."""

    def __init__(self, spec: AttentionDelta) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        return *delta_arguments(self.spec.dtype), tensor_argument("float32", 4)

    @host
    def __call__(
        self,
        grad_out: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        delta: cute.Tensor,
        grad_lse: Int64,
        copy: cute.Tensor,
        stream: Any,
    ) -> None:
        batches, length, heads, _ = out.shape
        grid = batches, copy.shape[2], heads
        tensors = DeltaTensors.of((grad_out, out, lse, delta), grad_lse)
        _launch(self.fmha_delta(tensors, Strided.of(copy), grid, length), grid, stream)

    @device
    def fmha_delta(self, tensors: DeltaTensors, copy: Strided, grid: tuple, length: Int32) -> None:
        spec, lane = self.spec, ptx.lane_index()
        batch, chunk, head = _locate(grid)
        with when(batch < grid[0]):
            rows = [chunk * CHUNK_ROWS + (lane >> 2) + half for half in (0, 8)]
            started = [
                tensors.start(spec.dtype, spec.head_dim, batch, head, row, row < length)
                for row in rows
            ]
            address = copy.at(batch, head, chunk) + Int64(16 * lane)
            for offset in range(0, 4 * CHUNK_ROWS * spec.head_dim, 512):
                ptx.store("global", address, [0] * 4, offset=offset)
            for finish in started:
                finish()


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
        kernel = self.fmha_rounding(
            Strided.of(copy), Strided.of(grad_q), grid, extent, width, scale
        )
        _launch(kernel, grid, stream)

    @device
    def fmha_rounding(
        self,
        copy: Strided,
        grad_q: Strided,
        grid: tuple,
        extent: Extent,
        width: Int32,
        scale: Float32,
    ) -> None:
        batch, chunk, head = _locate(grid)
        pieces = self.spec.head_dim // 8
        with when(batch < grid[0]):
            # A lane takes the registers of four lanes: eight columns of two rows.
            places = [
                ptx.unsigned_divmod(ptx.lane_index() + i, pieces) for i in range(0, 8 * pieces, 32)
            ]
            source = copy.at(batch, head, chunk)
            quads = [
                [
                    ptx.load("global", source + Int64(512 * piece + 64 * row + 16 * i), Float32, 4)
                    for i in range(4)
                ]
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
