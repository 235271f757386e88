"""The memory-bound kernels that give a row for each place. A warp takes one, a lane 8 columns.

A scale of a whole row takes two walks over it, the second from the caches.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ...specs.experts.kernels import ActivateRowsBackward, Activating, DispatchRows, Pass
from ...specs.gemm.parts import Matrix
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, cta_index, loop, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..gemm.scales import scale_address
from .vectors import E4M3, VECTOR, amax, differentiated, halves_of, input_columns, scale_of

_WARPS = 8
_Spec = TypeVar("_Spec", bound=Pass)
_Activation = TypeVar("_Activation", bound=Activating)


def _columns(width: Value) -> Iterator[tuple[Value, Value]]:
    for first in loop(0, width, 32 * VECTOR):
        column = first + VECTOR * ptx.lane_index()
        yield column, column < width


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
        """The words of 8 columns, or zeros."""
        address = ptx.advanced(matrix.address, (self.row, matrix.stride), (column, 2))
        return ptx.load("global", address, Int32, 4, exists)

    def values(self, matrix: Matrix, column: Value, exists: Value) -> list[Value]:
        return ptx.unpack(self.load(matrix, column, exists), self.spec.dtype)

    def store(self, column: Value, exists: Value, values: Sequence[Value]) -> None:
        out, words = self.spec.out, ptx.pack(values, self.spec.dtype)
        for place in self.places():
            address = ptx.advanced(out.address, (place, out.stride), (column, 2))
            ptx.store("global", address, words, exists)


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
        if self.spec.recipe != "none":
            return self._quantize()
        for at in _columns(self.spec.width):
            self.store(*at, self.values(self.spec.source, *at))

    def _quantize(self) -> None:
        spec, is_whole, of_lane = self.spec, self.spec.recipe == "row", Var(Float32(0))
        if is_whole:
            for at in _columns(spec.width):
                of_lane.set(ptx.fmax_nan(of_lane.get(), amax(self.values(spec.source, *at))))
            scale = scale_of(ptx.lanes_reduce(ptx.fmax_nan, of_lane.get(), 32))
        for column, exists in _columns(spec.width):
            values = self.values(spec.source, column, exists)
            if not is_whole:
                scale = scale_of(ptx.lanes_reduce(ptx.fmax_nan, amax(values), 128 // VECTOR))
            words = ptx.pack([value * ptx.reciprocal(scale) for value in values], E4M3)
            has_scale = column == 0 if is_whole else exists & (column & 127 == 0)
            out = spec.quantized
            for place in self.places():
                address = ptx.advanced(out.address, (place, out.stride), (column, 1))
                ptx.store("global", address, words, exists)
                address = scale_address(spec.scales, place, column >> 7)
                ptx.store("global", address, [scale], has_scale)


class ActivateRowsKernel(_RowKernel[_Activation]):
    def results(
        self, column: Value, exists: Value, grads: Sequence[Value]
    ) -> list[Sequence[Value]]:
        columns = input_columns(self.spec, column, self.spec.width)
        inputs = [self.load(self.spec.source, first, exists) for first in columns]
        return differentiated(self.spec, grads, inputs)

    def compute(self) -> None:
        for at in _columns(self.spec.width):
            self.store(*at, self.results(*at, [Float32(0)] * VECTOR)[-1])


class ActivateRowsBackwardKernel(ActivateRowsKernel[ActivateRowsBackward]):
    def compute(self) -> None:
        spec, dot = self.spec, Var(Float32(0))
        route = ptx.load("global", ptx.advanced(spec.routing.routes, (self.row, 4)), Int32)[0]
        weight = ptx.load("global", ptx.advanced(spec.weights, (route, 4)), Float32)[0]
        for column, exists in _columns(spec.width):
            grads = self.values(spec.grad, column, exists)
            *gradients, activation = self.results(column, exists, [x * weight for x in grads])
            for grad, value in zip(grads, activation, strict=True):
                dot.set(ptx.fma(grad, value, dot.get()))
            if spec.interleaved:
                joined = [value for pair in zip(*gradients, strict=True) for value in pair]
                gradients = [joined[:VECTOR], joined[VECTOR:]]
            for first, values in zip(
                input_columns(spec, column, spec.width), gradients, strict=True
            ):
                self.store(first, exists, values)
            last = halves_of(spec) * spec.width + column
            self.store(last, exists, [x * weight for x in activation])
        total = ptx.lanes_reduce(operator.add, dot.get(), 32)
        ptx.store("global", ptx.advanced(spec.dots, (route, 4)), [total], ptx.lane_index() == 0)
