"""The memory-bound kernels that give a row for each place. A warp takes one, a lane 8 columns.

A scale of a whole row takes two walks over it, the second from the caches.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ...specs.experts import ActivateRows, ActivateRowsBackward, DispatchRows, Rows
from ...specs.gemm_parts import GATED, Matrix
from ...specs.quantize import LARGEST, SMALLEST_SCALE
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, cta_index, loop, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..gemm.activations import differentiate, differentiate_swiglu
from ..gemm.scales import scale_address

_WARPS, _VECTOR, _E4M3 = 8, 8, "float8_e4m3fn"
_Spec = TypeVar("_Spec", bound=Rows)
_Activation = TypeVar("_Activation", bound=ActivateRows)
Vectors = Callable[[Value, Value], list[Value]]
"""Takes a column and whether it exists, and gives the 8 values from there, or zeros."""


def _columns(width: Value) -> Iterator[tuple[Value, Value]]:
    for first in loop(0, width, 32 * _VECTOR):
        column = first + _VECTOR * ptx.lane_index()
        yield column, column < width


def _amax(values: Sequence[Value]) -> Value:
    return ptx.tree_reduce(ptx.fmax_nan, list(map(ptx.fabs, values)))


class _RowKernel(Kernel[_Spec]):
    def launch(self) -> Launch:
        return Launch(ptx.ceil_div(self.most_rows(), _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        self.row = cta_index() * _WARPS + ptx.warp_index()
        await_earlier_kernels()
        with when(self.row < self.rows()):
            self.compute()

    def most_rows(self) -> Value:
        return self.spec.routing.slots

    def rows(self) -> Value:
        routing = self.spec.routing
        return ptx.load("global", ptx.advanced(routing.ends, (routing.experts - 1, 4)), Int32)[0]

    def compute(self) -> None:
        raise NotImplementedError

    def places(self) -> Iterator[Value]:
        """Where this warp's row goes."""
        yield self.row

    def load(self, matrix: Matrix, column: Value, exists: Value) -> list[Value]:
        address = ptx.advanced(matrix.address, (self.row, matrix.stride), (column, 2))
        return ptx.unpack(ptx.load("global", address, Int32, 4, exists), self.spec.dtype)

    def store(self, column: Value, exists: Value, values: Sequence[Value]) -> None:
        out, words = self.spec.out, ptx.pack(values, self.spec.dtype)
        for place in self.places():
            address = ptx.advanced(out.address, (place, out.stride), (column, 2))
            ptx.store("global", address, words, exists)

    def write(self, vectors: Vectors) -> None:
        if self.spec.recipe != "none":
            return self.quantize(vectors, self.spec.width)
        for at in _columns(self.spec.width):
            self.store(*at, vectors(*at))

    def quantize(self, vectors: Vectors, width: Value) -> None:
        spec, is_whole, largest = self.spec, self.spec.recipe == "row", Var(Float32(0))
        if is_whole:
            for column, exists in _columns(width):
                largest.set(ptx.fmax_nan(largest.get(), _amax(vectors(column, exists))))
            amax = ptx.lanes_reduce(ptx.fmax_nan, largest.get(), 32)
        for column, exists in _columns(width):
            values = vectors(column, exists)
            if not is_whole:
                amax = ptx.lanes_reduce(ptx.fmax_nan, _amax(values), 128 // _VECTOR)
            scale = ptx.fmax_nan(amax * (1 / LARGEST[_E4M3]), SMALLEST_SCALE)
            words = ptx.pack([value * ptx.reciprocal(scale) for value in values], _E4M3)
            has_scale = column == 0 if is_whole else exists & (column & 127 == 0)
            for place in self.places():
                target = ptx.advanced(
                    spec.quantized.address, (place, spec.quantized.stride), (column, 1)
                )
                ptx.store("global", target, words, exists)
                ptx.store(
                    "global", scale_address(spec.scales, place, column >> 7), [scale], has_scale
                )


class DispatchRowsKernel(_RowKernel[DispatchRows]):
    def most_rows(self) -> Value:
        return ptx.unsigned_divmod(self.spec.routing.slots, self.spec.routing.top)[0]

    rows = most_rows

    def places(self) -> Iterator[Value]:
        routing = self.spec.routing
        for route in loop(self.row * routing.top, (self.row + 1) * routing.top):
            place = ptx.load("global", ptx.advanced(routing.places, (route, 4)), Int32)[0]
            with when(place >= 0):
                yield place

    def compute(self) -> None:
        self.write(lambda *at: self.load(self.spec.source, *at))


class ActivateRowsKernel(_RowKernel[_Activation]):
    @property
    def halves(self) -> int:
        return 1 + (self.spec.activation in GATED)

    def input_columns(self, column: Value) -> list[Value]:
        """Of the vectors that make 8 columns of the result."""
        if self.spec.interleaved:
            return [2 * column, 2 * column + _VECTOR]
        return [column, column + self.spec.width][: self.halves]

    def results(
        self, column: Value, exists: Value, grads: Sequence[Value]
    ) -> list[Sequence[Value]]:
        """What `differentiate` gives, as vectors."""
        spec = self.spec
        inputs = [self.load(spec.source, own, exists) for own in self.input_columns(column)]
        if spec.interleaved:
            inputs = [[*inputs[0], *inputs[1]][half::2] for half in (0, 1)]
        elements = zip(grads, *inputs, strict=True)
        if spec.activation == "swiglu":
            results = [differentiate_swiglu(spec.swiglu, *element) for element in elements]
        else:
            results = [differentiate(spec.activation, *element) for element in elements]
        return list(zip(*results, strict=True))

    def compute(self) -> None:
        self.write(lambda at, exists: list(self.results(at, exists, [Float32(0)] * _VECTOR)[-1]))


class ActivateRowsBackwardKernel(ActivateRowsKernel[ActivateRowsBackward]):
    def compute(self) -> None:
        spec, dot, input_width = self.spec, Var(Float32(0)), self.halves * self.spec.width
        route = ptx.load("global", ptx.advanced(spec.routing.routes, (self.row, 4)), Int32)[0]
        weight = ptx.load("global", ptx.advanced(spec.weights, (route, 4)), Float32)[0]
        for column, exists in _columns(spec.width):
            grads = self.load(spec.grad, column, exists)
            *gradients, activation = self.results(column, exists, [x * weight for x in grads])
            for grad, value in zip(grads, activation, strict=True):
                dot.set(ptx.fma(grad, value, dot.get()))
            if spec.interleaved:
                joined = [value for pair in zip(*gradients, strict=True) for value in pair]
                gradients = [joined[:_VECTOR], joined[_VECTOR:]]
            for own, values in zip(self.input_columns(column), gradients, strict=True):
                self.store(own, exists, values)
            self.store(input_width + column, exists, [x * weight for x in activation])
        total = ptx.lanes_reduce(operator.add, dot.get(), 32)
        ptx.store("global", ptx.advanced(spec.dots, (route, 4)), [total], ptx.lane_index() == 0)
        if spec.recipe != "none":
            ptx.sync_warp()  # a scale block may span both halves, so it reads what others wrote
            self.quantize(lambda *at: self.load(spec.out, *at), input_width)
