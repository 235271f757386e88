"""A gated activation by itself, for a layer whose GEMM cannot apply it."""

from ...specs.gemm import Gate
from ...specs.gemm_parts import GATED
from ..common import ptx
from ..common.dsl import Int32
from .activations import activate
from .elementwise import _ElementwiseKernel, _Place


class GateKernel(_ElementwiseKernel[Gate]):
    vector = 8

    def compute(self, place: _Place) -> None:
        spec, dtype = self.spec, self.spec.dtype
        sources = (place.address(spec.preact, dtype, half) for half in range(2))
        loaded = [ptx.load("global", source, Int32, 4) for source in sources]
        pairs = zip(*(ptx.unpack(words, dtype) for words in loaded), strict=True)
        values = [activate(GATED[spec.activation], gate) * up for gate, up in pairs]
        ptx.store("global", place.address(spec.out, dtype), ptx.pack(values, dtype))
