"""Joins tensors. A row of the grid takes one of them, and a thread one vector of that."""

from ...specs.base import ITEM_BYTES
from ...specs.blocks.kernels import VECTOR, Join
from ..common import ptx
from ..common.dsl import Int32, Int64, cta_index, select, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels

_THREADS = 256


class JoinKernel(Kernel[Join]):
    def launch(self) -> Launch:
        ctas = Int32((self.spec.longest + (_THREADS - 1)) // _THREADS)
        return Launch((ctas, self.spec.count), _THREADS)

    def run(self, maps: Maps) -> None:
        spec, index = self.spec, Int64(cta_index()) * _THREADS + Int64(thread_index())
        size = VECTOR * ITEM_BYTES[spec.source_dtype]
        entry: tuple = spec.sources[0], Int64(0), spec.ends[0]
        for number, later in enumerate(
            zip(spec.sources[1:], spec.ends, spec.ends[1:], strict=False), 1
        ):
            entry = tuple(
                select(cta_index(1) == number, *pair) for pair in zip(later, entry, strict=True)
            )
        base, start, end = entry
        await_earlier_kernels()
        with when(start + index < end):
            source = base + index * size
            loads = (ptx.load("global", source, Int32, 4, offset=at) for at in range(0, size, 16))
            words = [word for loaded in loads for word in loaded]
            if spec.source_dtype != spec.dtype:
                words = ptx.pack(ptx.unpack(words, spec.source_dtype), spec.dtype)
            ptx.store("global", spec.out + (start + index) * 16, words)
