"""The kernels that quantise a tile of places, and its transpose from the same read.

A CTA takes 128 columns of a tile, a half warp 16 rows, and a lane 8 columns of those. Each lane
also keeps the scalars of one of its half's rows. For the transpose, eight lanes take the same
columns, so stores fill whole lines in both directions. Shared memory keeps the tile, in bf16, until
one barrier has brought the warps' amaxes together.
"""

import operator
from functools import partial
from typing import TypeVar

from ...specs.experts import kernels as specs
from ...specs.experts.kernels import TILE
from ...specs.gemm.parts import Matrix
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Value,
    Var,
    cta_index,
    either,
    loop,
    maximum,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..gemm.scales import scale_address
from .vectors import E4M3, VECTOR, amax, differentiated, halves_of, input_columns, scale_of

_ROWS, _KEPT_BYTES = 16, 2 * TILE * TILE
_SHARED_BYTES = _KEPT_BYTES + 16
_Spec = TypeVar("_Spec", bound=specs.Tiles)
Words = list[Value]


def _entry(vector: Value, index: Value, dtype: type = Int32, exists: Value = None) -> Value:
    return ptx.load("global", ptx.advanced(vector, (index, 4)), dtype, 1, exists)[0]


class CutTilesKernel(Kernel[specs.CutTiles]):
    def launch(self) -> Launch:
        return Launch(1, 32)

    def run(self, maps: Maps) -> None:
        routing, tiling, passed = self.spec.routing, self.spec.tiling, Var(Int32(0))
        await_earlier_kernels()
        for first in loop(0, routing.experts, 32):
            expert = first + ptx.lane_index()
            exists = expert < routing.experts
            start = _entry(routing.ends, expert - 1, exists=exists & (expert > 0))
            end = _entry(routing.ends, expert, exists=exists)
            count = select(exists, maximum(ptx.ceil_div(end - start, TILE), 1), 0)
            stop = ptx.prefix_sum(count) + passed.get()
            passed.set(ptx.shuffle(stop, 31))
            ptx.store("global", ptx.advanced(tiling.ends, (expert, 4)), [TILE * stop], exists)
            for index in loop(0, ptx.lanes_reduce(maximum, count, 32)):
                address = ptx.advanced(tiling.spans, (stop - count + index, 8))
                ptx.store("global", address, [start + TILE * index, end], index < count)


class _TileKernel(Kernel[_Spec]):
    rows_in_flight = _ROWS

    def launch(self) -> Launch:
        ctas = self.spec.tiling.tiles * ptx.ceil_div(self.spec.width, TILE)
        return Launch(ctas, TILE, _SHARED_BYTES, ctas_per_sm=4)

    def locate(self) -> tuple[Value, Value]:
        """This CTA's tile, and its strip of columns."""
        return ptx.unsigned_divmod(cta_index(), ptx.ceil_div(self.spec.width, TILE))

    def open(self) -> None:
        """Loads what belongs to this lane's `place`."""

    def inputs(self, row: Value) -> list[Words]:
        raise NotImplementedError

    def values(self, row: Value, inputs: list[Words]) -> list[Value]:
        raise NotImplementedError

    def close(self) -> None:
        """Stores what belongs to this lane's `place`."""

    def run(self, maps: Maps) -> None:
        spec, thread, (self.tile, self.strip) = self.spec, thread_index(), self.locate()
        self.column = TILE * self.strip + VECTOR * (thread & 15)
        self._memory = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES)
        await_earlier_kernels()
        used = _entry(spec.tiling.ends, spec.routing.experts - 1)
        first, self.end = ptx.load(
            "global", ptx.advanced(spec.tiling.spans, (self.tile, 8)), Int32, 2
        )
        self.first, self.place = first + (thread & -_ROWS), first + thread
        with when(TILE * self.tile < used):
            self.open()
            largest = self._compute()
            self.close()
            with when(spec.transposed != 0):
                self._write_transposed(largest)

    def exists(self, row: Value) -> Value:
        return (self.first + row < self.end) & (self.column < self.spec.width)

    def entry(self, vector: Value, dtype: type = Int32, index: Value = None) -> Value:
        """The entry of this lane's place, or at `index`."""
        return _entry(vector, self.place if index is None else index, dtype, self.place < self.end)

    def of_row(self, scalar: Value, row: Value) -> Value:
        return ptx.shuffle(scalar, (ptx.lane_index() & _ROWS) + row)

    def keep(self, held: Var, scalar: Value, row: Value) -> None:
        held.set(select(ptx.lane_index() & (_ROWS - 1) == row, scalar, held.get()))

    def load(
        self, matrix: Matrix, index: Value, column: Value, row: Value, words: int = 4
    ) -> Words:
        address = ptx.advanced(matrix.address, (index, matrix.stride), (column, 2))
        return ptx.load("global", address, Int32, words, self.exists(row))

    def _kept(self, half_warp: Value, vector: Value, row: Value) -> Value:
        """Where a vector waits for the tile's scale. Swizzled, for the banks."""
        return self._memory + 16 * (TILE * row + _ROWS * half_warp + (vector ^ half_warp))

    def _compute(self) -> Value:
        """Gives the amax. Rows are kept in bf16, which has the range of any gradient."""
        largest, position = Var(Float32(0)), (thread_index() >> 4, thread_index() & 15)
        for first in loop(0, _ROWS, self.rows_in_flight):
            rows = [first + row for row in range(self.rows_in_flight)]
            for row, inputs in zip(rows, list(map(self.inputs, rows)), strict=True):
                values = self.values(row, inputs)
                ptx.store("shared", self._kept(*position, row), ptx.pack(values, "bfloat16"))
                largest.set(ptx.fmax_nan(largest.get(), self.write_row(row, values)))
        return largest.get()

    def write_row(self, row: Value, values: list[Value]) -> Value:
        """Gives their amax, or a larger one of the tile."""
        return amax(values)

    def _write_transposed(self, largest: Value) -> None:
        spec, thread, amaxes = self.spec, thread_index(), self._memory + _KEPT_BYTES
        largest = ptx.lanes_reduce(ptx.fmax_nan, largest, 32)
        ptx.store("shared", amaxes + 4 * ptx.warp_index(), [largest], ptx.lane_index() == 0)
        ptx.sync_threads()
        scale = scale_of(amax(ptx.load("shared", amaxes, Float32, 4)))
        line, factor = TILE * self.strip + thread, ptx.reciprocal(scale)
        address = ptx.advanced(spec.transposed_scales, (self.tile, 4 * spec.width), (line, 4))
        ptx.store("global", address, [scale], line < spec.width)
        position, column = (thread & 7, thread >> 3), TILE * self.strip + (thread & -VECTOR)
        first = ptx.advanced(0, (self.tile, spec.width), (column, 1))
        address = ptx.advanced(spec.transposed, (first, TILE), (position[0], _ROWS))
        kept = [ptx.load("shared", self._kept(*position, row), Int32, 4) for row in range(_ROWS)]
        for word in range(VECTOR // 2):
            pairs = [ptx.unpack([words[word]], "bfloat16") for words in kept]
            for index, values in enumerate(zip(*pairs, strict=True), 2 * word):
                words = ptx.pack([value * factor for value in values], E4M3)
                ptx.store("global", address, words, column < spec.width, TILE * index)


class TransposeTokensKernel(_TileKernel[specs.TransposeTokens]):
    def locate(self) -> tuple[Value, Value]:
        """A strip of all tokens stays in the L2, while each is read for all its places."""
        return ptx.unsigned_divmod(cta_index(), self.spec.tiling.tiles)[::-1]

    def open(self) -> None:
        spec = self.spec
        self._token, route = self.entry(spec.routing.tokens), self.entry(spec.routing.routes)
        address, has_weight = ptx.advanced(spec.weights, (route, 4)), spec.weights != 0
        self._weight = ptx.load_over(
            "global", address, [Float32(1)], has_weight & (self.place < self.end)
        )[0]

    def inputs(self, row: Value) -> list[Words]:
        return [self.load(self.spec.source, self.of_row(self._token, row), self.column, row)]

    def values(self, row: Value, inputs: list[Words]) -> list[Value]:
        weight = self.of_row(self._weight, row)
        return [weight * value for value in ptx.unpack(inputs[0], self.spec.dtype)]


_Activation = TypeVar("_Activation", bound=specs.ActivateTiles)


class ActivateTilesKernel(_TileKernel[_Activation]):
    rows_in_flight = 4

    def open(self) -> None:
        self._scale = Var(Float32(0))

    def inputs(self, row: Value) -> list[Words]:
        columns = input_columns(self.spec, self.column, self.spec.width)
        return [self.load(self.spec.source, self.first + row, column, row) for column in columns]

    def values(self, row: Value, inputs: list[Words]) -> list[Value]:
        return list(differentiated(self.spec, [Float32(0)] * VECTOR, inputs)[-1])

    def write_row(self, row: Value, values: list[Value]) -> Value:
        out, largest = self.spec.quantized, ptx.lanes_reduce(ptx.fmax_nan, amax(values), _ROWS)
        scale = scale_of(largest)
        words = ptx.pack([value * ptx.reciprocal(scale) for value in values], E4M3)
        address = ptx.advanced(out.address, (self.first + row, out.stride), (self.column, 1))
        ptx.store("global", address, words, self.exists(row))
        self.keep(self._scale, scale, row)
        return largest

    def close(self) -> None:
        address = scale_address(self.spec.scales, self.place, self.strip)
        ptx.store("global", address, [self._scale.get()], self.place < self.end)


class ActivateTilesBackwardKernel(ActivateTilesKernel[specs.ActivateTilesBackward]):
    """The strips of a gate's halves read the same inputs, the second time from the L2."""

    def open(self) -> None:
        super().open()
        spec, self._dot = self.spec, Var(Float32(0))
        self._route = self.entry(spec.routing.routes)
        self._weight = self.entry(spec.weights, Float32, self._route)
        self._hidden = spec.width >> halves_of(spec) - 1
        self._is_up = self.column >= (spec.width if spec.interleaved else self._hidden)

    def _compute(self) -> Value:
        """A strip in a gate's second half needs neither that half, nor the gate's derivative."""
        compute, largest = super()._compute, Var(Float32(0))
        if halves_of(self.spec) == 1 or self.spec.interleaved:
            return compute()

        def branch(is_up: Value) -> None:
            self._is_up = is_up
            largest.set(compute())

        either(
            TILE * self.strip >= self._hidden, *(partial(branch, x) for x in (True, self._is_up))
        )
        return largest.get()

    def inputs(self, row: Value) -> list[Words]:
        spec, place = self.spec, self.first + row
        if spec.interleaved:
            grad = self.load(spec.grad, place, self.column >> 1, row, words=2)
            return [grad, self.load(spec.source, place, self.column, row)]
        if self._is_up is True:
            sources, column = (spec.grad, spec.source), self.column - self._hidden
            return [*(self.load(matrix, place, column, row) for matrix in sources), [Int32(0)] * 4]
        column = self.column - select(self._is_up, self._hidden, 0)
        preact = (
            self.load(spec.source, place, at, row)
            for at in input_columns(spec, column, self._hidden)
        )
        return [self.load(spec.grad, place, column, row), *preact]

    def values(self, row: Value, inputs: list[Words]) -> list[Value]:
        grads, weight = ptx.unpack(inputs[0], self.spec.dtype), self.of_row(self._weight, row)
        *gradients, activation = differentiated(self.spec, [x * weight for x in grads], inputs[1:])
        if self._is_up is True:
            return list(gradients[-1])
        dot = Float32(0)
        for grad, value in zip(grads, activation, strict=True):
            dot = ptx.fma(grad, value, dot)
        dot = ptx.lanes_reduce(operator.add, select(self._is_up, Float32(0), dot), _ROWS)
        self.keep(self._dot, dot, row)
        if self.spec.interleaved:
            return [value for pair in zip(*gradients, strict=True) for value in pair]
        return [
            select(self._is_up, *pair) for pair in zip(gradients[-1], gradients[0], strict=True)
        ]

    def close(self) -> None:
        super().close()
        shares = ptx.ceil_div(self.spec.width, TILE)
        address = ptx.advanced(self.spec.dots, (self._route, 4 * shares), (self.strip, 4))
        ptx.store("global", address, [self._dot.get()], self.place < self.end)
