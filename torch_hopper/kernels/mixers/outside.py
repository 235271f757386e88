"""Zeroes the rows that belong to no packed sequence. A CTA takes one row at a time."""

from ...specs.mixers.outside import ZeroOutside
from ..common import ptx
from ..common.dsl import Int32, cta_index, loop, thread_index
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from .sequences import extent_of

_THREADS = 256


class ZeroOutsideKernel(Kernel[ZeroOutside]):
    def launch(self) -> Launch:
        return Launch(self.spec.ctas, _THREADS)

    def run(self, maps: Maps) -> None:
        spec, extent = self.spec, extent_of(self.spec.sequences)
        await_earlier_kernels()
        for origin, length in map(extent.segment, (Int32(0), extent.segments - 1)):
            for row in loop(origin + cta_index(), origin + length, spec.ctas):
                for address, size in zip(spec.addresses, spec.row_bytes, strict=True):
                    first = ptx.advanced(address, (row, size))
                    for index in loop(thread_index(), size >> 1, _THREADS):
                        ptx.store_element(ptx.advanced(first, (index, 2)), Int32(0), 2, True)
