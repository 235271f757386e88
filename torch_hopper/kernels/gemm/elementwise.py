"""The memory-bound kernels around the GEMMs. A thread takes one vector of a matrix."""

import operator
from typing import NamedTuple, TypeVar

from ...specs.base import ITEM_BYTES
from ...specs.gemm.kernels import Activate, ActivationGradient, CopyRows, Elementwise, SplitSum
from ...specs.gemm.parts import GATED, Matrix
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, cta_index, loop, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels, release_later_kernels
from ..common.wgmma import Registers
from .activations import activate, differentiate

_THREADS = 256
_Spec = TypeVar("_Spec", bound=Elementwise)


class Place(NamedTuple):
    batch: Value
    row: Value
    column: Value

    def address(self, matrix: Matrix, dtype: str, half: int = 0) -> Value:
        strides = matrix.batch_stride, matrix.stride, ITEM_BYTES[dtype], matrix.half_stride
        return ptx.advanced(matrix.address, *zip((*self, half), strides, strict=True))


class ElementwiseKernel(Kernel[_Spec]):
    vector: int

    def launch(self) -> Launch:
        m, n, _, batches = self.spec.problem
        vectors = Int64(batches) * Int64(m) * Int64(ptx.ceil_div(n, self.vector))
        return Launch(Int32((vectors + (_THREADS - 1)) // _THREADS), _THREADS)

    def run(self, maps: Maps) -> None:
        problem, index = self.spec.problem, cta_index() * _THREADS + thread_index()
        rest, vector = ptx.unsigned_divmod(index, ptx.ceil_div(problem.n, self.vector))
        batch, row = ptx.unsigned_divmod(rest, problem.m)
        release_later_kernels()  # so that the next GEMM prefetches meanwhile
        await_earlier_kernels()
        with when(batch < problem.batches):
            self.compute(Place(batch, row, vector * self.vector))

    def compute(self, place: Place) -> None:
        raise NotImplementedError


class SplitSumKernel(ElementwiseKernel[SplitSum]):
    vector, _LOADS = 4, 8

    def compute(self, place: Place) -> None:
        spec, dtype = self.spec, self.spec.out_dtype
        kind = Int32 if dtype == "int32" else Float32
        totals = Registers(self.vector, kind(0))

        def load(split: Value) -> list[Value]:
            partial_place = place._replace(batch=place.batch * spec.splits + split)
            address = partial_place.address(spec.partials, "float32")
            return ptx.load("global", address, kind, self.vector, split < spec.splits)

        for first in loop(0, spec.splits, self._LOADS):
            columns = zip(totals.get(), *[load(first + i) for i in range(self._LOADS)], strict=True)
            totals.set([sum(terms[1:], terms[0]) for terms in columns])
        words = totals.get() if kind is Int32 else ptx.pack(totals.get(), dtype)
        ptx.store("global", place.address(spec.out, dtype), words)


class CopyRowsKernel(ElementwiseKernel[CopyRows]):
    vector = 8

    def compute(self, place: Place) -> None:
        spec, head = self.spec, Int32(place.address(self.spec.out, "float16")) >> 1 & 7
        place = place._replace(column=place.column - head)
        source, out = (place.address(matrix, "float16") for matrix in (spec.source, spec.out))

        def within(width: Value) -> list[Value]:
            return [(place.column + i >= 0) & (place.column + i < width) for i in range(8)]

        is_read, is_written = within(spec.source_width), within(spec.out_width)
        units = [ptx.load_element("global", source, 2, x, 2 * i) for i, x in enumerate(is_read)]
        words = [low | high << 16 for low, high in zip(units[::2], units[1::2], strict=True)]
        is_whole = is_written[0] & is_written[-1]
        ptx.store("global", out, words, is_whole)
        with when(~is_whole):
            for index, (bits, exists) in enumerate(zip(units, is_written, strict=True)):
                ptx.store_element(out, bits, 2, exists, 2 * index)


class ActivateKernel(ElementwiseKernel[Activate]):
    vector = 8

    def compute(self, place: Place) -> None:
        spec, dtype, name = self.spec, self.spec.dtype, self.spec.activation
        halves = (place.address(spec.preact, dtype, half) for half in range(1 + (name in GATED)))
        gate, *up = [ptx.unpack(ptx.load("global", half, Int32, 4), dtype) for half in halves]
        values = [activate(GATED.get(name, name), x) for x in gate]
        values = list(map(operator.mul, values, *up)) if up else values
        ptx.store("global", place.address(spec.out, dtype), ptx.pack(values, dtype))


class ActivationGradientKernel(ElementwiseKernel[ActivationGradient]):
    vector = 8

    def compute(self, place: Place) -> None:
        spec, dtype, name = self.spec, self.spec.dtype, self.spec.activation
        halves = (place.address(spec.preact, dtype, half) for half in range(1 + (name in GATED)))
        sources = place.address(spec.grad_out, dtype), *halves
        loaded = [ptx.load("global", source, Int32, 4) for source in sources]
        elements = zip(*(ptx.unpack(words, dtype) for words in loaded), strict=True)
        results = (differentiate(name, *element)[:-1] for element in elements)
        for half, values in enumerate(zip(*results, strict=True)):
            ptx.store("global", place.address(spec.out, dtype, half), ptx.pack(values, dtype))
