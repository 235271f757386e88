"""A GEMM whose K and N are at most 32. TMA is slow on such short rows, so it uses none.

A warp holds all of B in registers, and takes its rows of A straight from global memory. The orders
of K and of N within an MMA are free, so a lane loads and stores 8 neighbouring elements of a row.
"""

from ...specs.gemm.kernels import THIN, Thin
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, cta_index, loop, minimum
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from .few_rows import load_element, multiply_vectors

_WARPS, _WARP_ROWS, _ROWS_IN_FLIGHT = 8, 256, 64


class ThinKernel(Kernel[Thin]):
    def launch(self) -> Launch:
        return Launch(ptx.ceil_div(self.spec.problem.m, _WARPS * _WARP_ROWS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        spec, (m, n, k, _), lane = self.spec, self.spec.problem, ptx.lane_index()
        lane_column, start = 8 * (lane & 3), (cta_index() * _WARPS + ptx.warp_index()) * _WARP_ROWS
        await_earlier_kernels()
        # MMA i gives a lane its columns 2 i and 2 i + 1.
        columns = [(lane & 24) + 2 * i + (lane >> 2 & 1) for i in range(THIN // 8)]
        b = [self._of_b(column, lane_column) for column in columns]
        bias = [load_element(spec.bias, 0, lane_column + i, lane_column < n) for i in range(8)]
        for first in loop(start, minimum(start + _WARP_ROWS, m), _ROWS_IN_FLIGHT):
            rows = [first + (lane >> 2) + i for i in range(0, _ROWS_IN_FLIGHT, 8)]
            sources = (
                ptx.advanced(spec.a.address, (row, spec.a.stride), (lane_column, 2)) for row in rows
            )
            a = [
                ptx.load("global", source, Int32, 4, (row < m) & (lane_column < k))
                for source, row in zip(sources, rows, strict=True)
            ]
            for pair in range(0, len(rows), 2):
                zeros, dtypes = [Float32(0)] * 4, [spec.dtype] * 2
                sums = [multiply_vectors(zeros, a[pair], a[pair + 1], x, *dtypes) for x in b]
                for half, row in enumerate(rows[pair : pair + 2]):
                    totals = (x for four in sums for x in four[2 * half : 2 * half + 2])
                    values = [ptx.fma(x, spec.alpha, y) for x, y in zip(totals, bias, strict=True)]
                    target = ptx.advanced(
                        spec.out.address, (row, spec.out.stride), (lane_column, 2)
                    )
                    ptx.store(
                        "global",
                        target,
                        ptx.pack(values, spec.dtype),
                        (row < m) & (lane_column < n),
                    )

    def _of_b(self, column: Value, first_k: Value) -> list[Value]:
        spec = self.spec
        exists = (column < spec.problem.n) & (first_k < spec.problem.k)
        origin = ptx.advanced(spec.b.address, (column, spec.b.stride))
        addresses = (ptx.advanced(origin, (first_k + i, spec.b_k_stride)) for i in range(8))
        halves = [ptx.load_element("global", address, 2, exists) for address in addresses]
        return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
