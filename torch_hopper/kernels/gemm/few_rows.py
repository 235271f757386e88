"""A GEMM of up to 16 rows, whose time is that of reading B once.

    a CTA     takes 16 columns of the output, and all of K
    a warp    takes every eighth run of K, straight from global memory into its MMAs
    a thread  then adds the warps' sums of one element, in a fixed order, and finishes it

Shared memory holds only the warps' sums, behind one barrier.

The order of K within an MMA is free, if both operands agree. So a lane takes 16 neighbouring bytes
of a row, in as few loads as the alignment allows. Each alignment gives the same bits.
"""

import operator
from functools import reduce

from ...specs.base import FLOATS, ITEM_BYTES
from ...specs.gemm.kernels import FEW_ROWS, Elements, FewRows
from ...specs.gemm.parts import Scales
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    cta_index,
    instruction,
    loop,
    minimum,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels, release_later_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers, warp_mma

_COLUMNS, _WARPS = 16, 8
_SUMS_BYTES = 4 * FEW_ROWS * _COLUMNS
_PIECE_BYTES = 64
"""Of each row, in one load of four lanes."""
_PIECES = 4
"""Of a warp's run. All are requested before the first is used."""
_PREFETCHED_BYTES = 4 << 20


class FewRowsKernel(Kernel[FewRows]):
    def launch(self) -> Launch:
        ctas = ptx.ceil_div(self.spec.problem.n, _COLUMNS)
        return Launch(ctas, 32 * _WARPS, _WARPS * _SUMS_BYTES, ctas_per_sm=2)

    def run(self, maps: Maps) -> None:
        spec, thread, lane = self.spec, thread_index(), ptx.lane_index()
        memory, first = Arena(size=_WARPS * _SUMS_BYTES).take(0), cta_index() * _COLUMNS
        row, column = thread >> 4, first + (thread & 15)
        self._length = spec.problem.k * ITEM_BYTES[spec.a_dtype]
        release_later_kernels()
        self._prefetch(first + row)
        await_earlier_kernels()
        exists = (row < spec.problem.m) & (column < spec.problem.n)
        scales = _scale(spec.row_scales, row, exists), _scale(spec.column_scales, column, exists)
        addend, bias = (load_element(x, row, column, exists) for x in (spec.addend, spec.bias))

        sums = Registers(8, Float32(0))
        for access in (16, 8, 4, 2):
            with when(spec.access == access):
                self._accumulate(sums, first, access)
        lane_sums = (
            memory + ptx.warp_index() * _SUMS_BYTES + 4 * _COLUMNS * (lane >> 2) + 8 * (lane & 3)
        )
        for pair in range(4):
            offset = 32 * (pair >> 1) + 32 * _COLUMNS * (pair & 1)
            ptx.store("shared", lane_sums, sums.get()[2 * pair : 2 * pair + 2], offset=offset)
        ptx.sync_threads()
        terms = [
            ptx.load("shared", memory + 4 * thread, Float32, offset=warp * _SUMS_BYTES)[0]
            for warp in range(_WARPS)
        ]
        total = ptx.tree_reduce(operator.add, terms) * (scales[0] * spec.alpha) * scales[1]
        with when(exists):
            address = ptx.advanced(spec.out.address, (row, spec.out.stride))
            result = ptx.fma(addend, spec.beta, total) + bias
            ptx.store_rounded(address, column, result, spec.out.dtype)

    def _prefetch(self, column: Value) -> None:
        """Memory works on the start of each of B's rows while the kernel before ends."""
        spec, start = self.spec, 128 * (thread_index() & 15)
        share = ptx.unsigned_divmod(_PREFETCHED_BYTES, spec.problem.n)[0]
        with when((column < spec.problem.n) & (start < minimum(share, self._length))):
            address = ptx.advanced(spec.b.address, (column, spec.b.stride), (start, 1))
            instruction("prefetch.global.L2 [$0];", address)

    def _accumulate(self, sums: Registers, first_column: Value, access: int) -> None:
        spec, lane = self.spec, ptx.lane_index()
        pieces = _PIECES if access > 2 else 1  # each 2 bytes take a register on their way
        lane_offset = 16 * (lane & 3)
        lines = [
            (ptx.advanced(matrix.address, (line, matrix.stride), (lane_offset, 1)), line < count)
            for matrix, first, count in (
                (spec.b, first_column, spec.problem.n),
                (spec.a, 0, spec.problem.m),
            )
            for line in (first + (lane >> 2), first + (lane >> 2) + 8)
        ]
        run = _PIECES * _PIECE_BYTES
        for run_start in loop(ptx.warp_index() * run, self._length, _WARPS * run):
            for start in (
                loop(run_start, run_start + run, pieces * _PIECE_BYTES)
                if pieces < _PIECES
                else [run_start]
            ):
                left = self._length - start - lane_offset
                loaded = [
                    [
                        _vector(address + Int64(start), select(exists, left, 0), offset, access)
                        for offset in range(0, pieces * _PIECE_BYTES, _PIECE_BYTES)
                    ]
                    for address, exists in lines
                ]
                for *columns, upper, lower in zip(*loaded, strict=True):
                    self._multiply(sums, upper, lower, columns)

    def _multiply(
        self, sums: Registers, upper: list[Value], lower: list[Value], columns: list[list[Value]]
    ) -> None:
        values, dtypes = sums.get(), (self.spec.a_dtype, self.spec.b_dtype)
        for i, right in zip((0, 4), columns, strict=True):
            values[i : i + 4] = multiply_vectors(values[i : i + 4], upper, lower, right, *dtypes)
        sums.set(values)


def multiply_vectors(
    sums: list[Value], upper: list[Value], lower: list[Value], right: list[Value], *dtypes: str
) -> list[Value]:
    """Each lane has 16 bytes of K: of its two rows, and of its column."""
    for k in (0, 2):
        left = upper[k], lower[k], upper[k + 1], lower[k + 1]
        sums = warp_mma(sums, left, right[k : k + 2], *dtypes)
    return sums


def _vector(address: Value, remaining: Value, offset: int, access: int) -> list[Value]:
    """The 16 bytes at `offset`, with zeros from `remaining` on."""
    places = [(remaining > at, at) for at in range(offset, offset + 16, access)]
    if access > 2:
        return [x for at in places for x in ptx.load("global", address, Int32, access // 4, *at)]
    halves = [ptx.load_element("global", address, 2, *place) for place in places]
    return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _scale(scales: Scales, index: Value, exists: Value) -> Value:
    address = scales.address + 4 * ptx.advanced(0, (index, scales.stride))
    return ptx.load_over("global", address, [Float32(1)], exists & (scales.address != 0))[0]


def load_element(matrix: Elements, row: Value, column: Value, exists: Value) -> Value:
    """0 where the matrix is absent."""

    def as_dtype(dtype: str) -> Value:
        size, is_read = ITEM_BYTES[dtype], (matrix.dtype == FLOATS.index(dtype)) & exists
        address = ptx.advanced(matrix.address, (row, matrix.stride), (column, size))
        bits = ptx.load_element("global", address, size, is_read & (matrix.address != 0))
        return ptx.unpack([bits], dtype)[0]

    return reduce(operator.add, map(as_dtype, FLOATS))
