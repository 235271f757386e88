"""Widens a weight at the memory's rate.

    a warp  takes a run of one row, and requests all of it before it uses the first
    a lane  takes 8 neighbouring elements at a time, or 1 where those are misaligned or ragged

There is no shared memory, and no barrier.
"""

from ...specs.base import ITEM_BYTES
from ...specs.quantized.formats import FORMATS
from ...specs.quantized.kernels import VECTOR, Dequantize
from ..common import ptx
from ..common.dsl import Int32, Int64, Value, cta_index, either, select
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels, release_later_kernels
from .decoding import Codebook, Scales, e4m3_pair

_WARPS, _LOADS = 8, 4


class DequantizeKernel(Kernel[Dequantize]):
    def _runs(self, width: Value) -> Value:
        """Of a row."""
        return ptx.ceil_div(self.spec.weight.columns, 32 * _LOADS * width)

    def launch(self) -> Launch:
        weight = self.spec.weight
        warps = weight.batches * weight.rows * self._runs(self.spec.width)
        return Launch(ptx.ceil_div(warps, _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        self._format = FORMATS[self.spec.format]
        self._codebook = Codebook(self._format)
        release_later_kernels()
        await_earlier_kernels()
        either(self.spec.width == VECTOR, lambda: self._widen(VECTOR), lambda: self._widen(1))

    def _widen(self, width: int) -> None:
        spec, weight, per_byte = self.spec, self.spec.weight, self._format.per_byte
        line, run = ptx.unsigned_divmod(cta_index() * _WARPS + ptx.warp_index(), self._runs(width))
        batch, row = ptx.unsigned_divmod(line, weight.rows)
        source = ptx.advanced(weight.data, (batch, weight.batch_stride), (row, weight.stride))
        first, scales = (
            (run * 32 * _LOADS + ptx.lane_index()) * width,
            Scales(spec, is_ragged=width == 1),
        )
        start, pieces, requested = scales.start_of(batch, row), [], []
        for k in (first + 32 * width * index for index in range(_LOADS)):
            exists = (k < weight.columns) & (batch < weight.batches)
            address = source + Int64(k >> (per_byte - 1))
            if width == 1:
                words = [ptx.load_element("global", address, 1, exists)]
            else:
                words = ptx.load("global", address, Int32, width // (4 * per_byte), exists)
            pieces.append((k, exists, words))
            requested += scales.request(start, k, exists)
        size = ITEM_BYTES[spec.dtype]
        target = ptx.advanced(spec.out, (line, Int64(weight.columns) * size))
        for (k, exists, words), factor in zip(pieces, scales.decode(requested), strict=True):
            values = self._vector(words) if width > 1 else 2 * [self._element(words[0], k)]
            packed = ptx.pack([value * factor for value in values], spec.dtype)
            address = ptx.advanced(target, (k, size))
            if width == 1:
                ptx.store_element(address, packed[0], size, exists)
            else:
                for at in range(0, len(packed), 4):
                    ptx.store("global", address, packed[at : at + 4], exists, 4 * at)

    def _vector(self, words: list[Value]) -> list[Value]:
        if not self._format.values:
            return [x for word in words for bits in (word, word >> 16) for x in e4m3_pair(bits)]
        shifts = [8 * byte + shift for byte in range(4) for shift in self._format.shifts]
        return [self._codebook[words[0] >> shift] for shift in shifts]

    def _element(self, byte: Value, k: Value) -> Value:
        if not self._format.values:
            return e4m3_pair(byte)[0]
        even, odd = self._format.shifts
        return self._codebook[byte >> select((k & 1) == 0, Int32(even), odd)]
