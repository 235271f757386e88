"""The dropout before LoRA's adapters. A thread takes one vector of the matrix, in every copy.

The masks are drawn again in the backward, so nothing is saved. A draw serves four columns.
"""

from collections.abc import Iterator
from typing import TypeVar

from ...specs.blocks.kernels import VECTOR, AdapterDropout, SpreadDropped, SumDropped
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Uint32,
    Value,
    cta_index,
    loop,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.philox import philox
from ..common.wgmma import Registers

_THREADS = 256
_Spec = TypeVar("_Spec", bound=AdapterDropout)


class _DropoutKernel(Kernel[_Spec]):
    def launch(self) -> Launch:
        vectors = Int64(self.spec.rows) * Int64(self.spec.vectors)
        return Launch(Int32((vectors + (_THREADS - 1)) // _THREADS), _THREADS)

    def run(self, maps: Maps) -> None:
        spec, index = self.spec, cta_index() * _THREADS + thread_index()
        self._row, self._vector = ptx.unsigned_divmod(index, spec.vectors)
        await_earlier_kernels()
        with when(self._row < spec.rows):
            self._seed = [ptx.load("global", spec.seed + Int64(i), Int32)[0] for i in (0, 4)]
            self.compute(ptx.advanced(spec.matrix, (self._row, spec.stride), (self._vector, 16)))

    def compute(self, place: Value) -> None:
        """`place` is the vector's address in the matrix."""
        raise NotImplementedError

    def place_in(self, copy: Value) -> Value:
        row = Int64(copy) * Int64(self.spec.rows) + Int64(self._row)
        return self.spec.stacked + (row * Int64(self.spec.vectors) + Int64(self._vector)) * 16

    def kept(self, words: list[Value], copy: Value) -> Iterator[Value]:
        """Each word has two elements, and each word of a draw the random bits of two."""
        threshold = Uint32(self.spec.threshold << 16)
        key, salt = philox(self.spec.first_stream + copy, self._seed[1], self._seed[0])
        draws = (philox(self._row, 2 * self._vector + half + salt, key) for half in range(2))
        for word, bits in zip(words, (bits for draw in draws for bits in draw), strict=True):
            low = select(Uint32(bits << 16) >= threshold, Int32(0xFFFF), 0)
            yield word & (low | select(Uint32(bits) >= threshold, Int32(-0x10000), 0))


class SpreadKernel(_DropoutKernel[SpreadDropped]):
    def compute(self, place: Value) -> None:
        words = ptx.load("global", place, Int32, 4)
        for copy in loop(0, self.spec.copies):
            ptx.store("global", self.place_in(copy), list(self.kept(words, copy)))


class SumKernel(_DropoutKernel[SumDropped]):
    def compute(self, place: Value) -> None:
        dtype, totals = self.spec.dtype, Registers(VECTOR, Float32(0))
        for copy in loop(0, self.spec.copies):
            words = ptx.load("global", self.place_in(copy), Int32, 4)
            terms = ptx.unpack(list(self.kept(words, copy)), dtype)
            totals.set([total + term for total, term in zip(totals.get(), terms, strict=True)])
        ptx.store("global", place, ptx.pack(totals.get(), dtype))
