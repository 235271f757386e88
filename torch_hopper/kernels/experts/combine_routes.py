"""Adds up each token's rows in fp32, in the order of its slots. A thread takes 8 columns."""

from ...specs.experts.kernels import CombineRoutes
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, cta_index, loop, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers

_THREADS, _VECTOR, _LOADS = 256, 8, 4


class CombineRoutesKernel(Kernel[CombineRoutes]):
    @property
    def _tokens(self) -> Value:
        return ptx.unsigned_divmod(self.spec.routing.slots, self.spec.routing.top)[0]

    def launch(self) -> Launch:
        vectors = Int64(self._tokens) * Int64(self.spec.width >> 3)
        return Launch(Int32((vectors + (_THREADS - 1)) // _THREADS), _THREADS)

    def run(self, maps: Maps) -> None:
        spec, top = self.spec, self.spec.routing.top
        token, vector = ptx.unsigned_divmod(
            cta_index() * _THREADS + thread_index(), spec.width >> 3
        )
        await_earlier_kernels()
        with when(token < self._tokens):
            sums = Registers(_VECTOR, Float32(0))
            for first in loop(0, top, _LOADS):
                slots = [
                    self._slot(token * top + first + i, first + i < top) for i in range(_LOADS)
                ]
                rows = [
                    ptx.load(
                        "global",
                        ptx.advanced(
                            spec.source.address, (place, spec.source.stride), (vector, 16)
                        ),
                        Int32,
                        4,
                        place >= 0,
                    )
                    for place, _ in slots
                ]
                for (place, weight), words in zip(slots, rows, strict=True):
                    with when(place >= 0):  # a dropped slot's weight may be anything
                        terms = zip(ptx.unpack(words, spec.dtype), sums.get(), strict=True)
                        sums.set([ptx.fma(term, weight, total) for term, total in terms])
            target = ptx.advanced(spec.out.address, (token, spec.out.stride), (vector, 16))
            ptx.store("global", target, ptx.pack(sums.get(), spec.dtype))

    def _slot(self, route: Value, exists: Value) -> tuple[Value, Value]:
        """Its place and its weight."""
        places, weights, offset = self.spec.routing.places, self.spec.weights, 4 * Int64(route)
        return (
            ptx.load_over("global", places + offset, [Int32(-1)], exists)[0],
            ptx.load_over("global", weights + offset, [Float32(1)], exists & (weights != 0))[0],
        )
