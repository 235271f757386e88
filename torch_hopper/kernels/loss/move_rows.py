"""Gathers, scatters, adds and scales rows. A thread takes 8 columns of one."""

from ...specs.base import ITEM_BYTES
from ...specs.loss.kernels import MoveRows
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    Var,
    cta_index,
    loop,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from ..gemm.logits import counted_rows

_THREADS, _VECTOR = 256, 8


class MoveRowsKernel(Kernel[MoveRows]):
    def launch(self) -> Launch:
        vectors = Int64(self.spec.rows) * Int64(self.spec.width >> 3)
        return Launch(Int32((vectors + (_THREADS - 1)) // _THREADS), _THREADS)

    def run(self, maps: Maps) -> None:
        spec, size, out_size = (
            self.spec,
            ITEM_BYTES[self.spec.dtype],
            ITEM_BYTES[self.spec.out_dtype],
        )
        row, vector = ptx.unsigned_divmod(cta_index() * _THREADS + thread_index(), spec.width >> 3)
        await_earlier_kernels()
        counted = Var(spec.rows)
        with when(spec.count.address != 0):
            counted.set(counted_rows(spec.count))

        def listed(indices: Value, at: Value) -> Value:
            return ptx.load_over("global", ptx.advanced(indices, (at, 4)), [row], indices != 0)[0]

        with when(row < spec.rows):
            source, exists, sums = spec.source, row < counted.get(), Registers(_VECTOR, Float32(0))
            source_row = listed(spec.gathers, select(exists, row, 0))
            is_read = exists | ((spec.gathers != 0) & (counted.get() > 0))
            first = ptx.advanced(
                source.address, (source_row, source.stride), (vector, _VECTOR * size)
            )
            target = ptx.advanced(
                spec.out.address,
                (listed(spec.scatters, row), spec.out.stride),
                (vector, _VECTOR * out_size),
            )
            address = spec.scales + 4 * ptx.advanced(0, (row, spec.scale_stride))
            scale = ptx.load_over("global", address, [Float32(1)], exists & (spec.scales != 0))[0]
            for batch in loop(0, select(is_read, spec.batches, 0)):
                of_batch = ptx.advanced(first, (batch, source.batch_stride))
                words = [
                    x
                    for at in range(0, _VECTOR * size, 16)
                    for x in ptx.load("global", of_batch, Int32, 4, offset=at)
                ]
                terms = zip(sums.get(), ptx.unpack(words, spec.dtype), strict=True)
                sums.set([total + term for total, term in terms])
            words = ptx.pack([total * scale for total in sums.get()], spec.out_dtype)
            for index in range(0, len(words), 4):
                ptx.store("global", target, words[index : index + 4], offset=4 * index)
