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
    minimum,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from ..gemm.logits import counted_rows

_THREADS, _VECTOR, _MOST_PIECES = 256, 8, 16


class MoveRowsKernel(Kernel[MoveRows]):
    @property
    def _scales_in_place(self) -> Value:
        """By one factor. If that is 1, as it is for most losses, there is nothing to do."""
        spec = self.spec
        return (spec.scale_stride == 0) & (spec.source.address == spec.out.address)

    def _pieces(self) -> tuple[Value, Value]:
        """Of `_THREADS` vectors: in all, and of a CTA. Fewer CTAs take less time to do nothing."""
        vectors = Int64(self.spec.rows) * Int64(self.spec.width >> 3)
        pieces = Int32((vectors + (_THREADS - 1)) // _THREADS)
        return pieces, select(self._scales_in_place, minimum((pieces >> 14) + 1, _MOST_PIECES), 1)

    def launch(self) -> Launch:
        return Launch(ptx.ceil_div(*self._pieces()), _THREADS)

    def run(self, maps: Maps) -> None:
        pieces = self._pieces()[1]
        await_earlier_kernels()
        (factor,) = ptx.load("global", self.spec.scales, Float32, guard=self._scales_in_place)
        for piece in loop(0, select(factor == 1.0, 0, pieces)):
            self._move((cta_index() * pieces + piece) * _THREADS + thread_index())

    def _move(self, index: Value) -> None:
        spec, size, out_size = (
            self.spec,
            ITEM_BYTES[self.spec.dtype],
            ITEM_BYTES[self.spec.out_dtype],
        )
        row, vector = ptx.unsigned_divmod(index, spec.width >> 3)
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
