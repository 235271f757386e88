"""An embedding's gradient. A thread takes 8 columns of a run of equal tokens, in their order."""

from ...specs.base import ITEM_BYTES
from ...specs.loss.kernels import AddRows
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, Var, cta_index, repeat_while, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers

_THREADS, _VECTOR, _BATCH = 64, 8, 8


class AddRowsKernel(Kernel[AddRows]):
    @property
    def _row_ctas(self) -> Value:
        return ptx.ceil_div(self.spec.width, _THREADS * _VECTOR)

    def launch(self) -> Launch:
        return Launch(self.spec.rows * self._row_ctas, _THREADS)

    def _is_token(self, place: Value, token: Value) -> Value:
        exists = (place >= 0) & (place < self.spec.rows)
        address = ptx.advanced(self.spec.tokens, (place, 4))
        return exists & (ptx.load("global", address, Int32, guard=exists)[0] == token)

    def _load(self, address: Value, guard: Value = None) -> list[Value]:
        offsets = range(0, _VECTOR * ITEM_BYTES[self.spec.dtype], 16)
        return [x for at in offsets for x in ptx.load("global", address, Int32, 4, guard, at)]

    def run(self, maps: Maps) -> None:
        spec, size = self.spec, ITEM_BYTES[self.spec.dtype]
        first, part = ptx.unsigned_divmod(cta_index(), self._row_ctas)
        column = _VECTOR * (_THREADS * part + thread_index())
        await_earlier_kernels()
        (token,) = ptx.load("global", ptx.advanced(spec.tokens, (first, 4)), Int32)
        counts = (token >= 0) & (token < spec.table_rows) & (token != spec.padding)
        with when(counts & (column < spec.width) & ~self._is_token(first - 1, token)):
            target = ptx.advanced(spec.table.address, (token, spec.table.stride), (column, size))
            sums, place = Registers(_VECTOR, Float32(0)), Var(first)
            with repeat_while(lambda: self._is_token(place.get(), token)):
                self._add_batch(sums, place.get(), token, column * size)
                place.add(_BATCH)
            terms = zip(ptx.unpack(self._load(target), spec.dtype), sums.get(), strict=True)
            words = ptx.pack([before + total for before, total in terms], spec.dtype)
            for index in range(0, len(words), 4):
                ptx.store("global", target, words[index : index + 4], offset=4 * index)

    def _add_batch(self, sums: Registers, first: Value, token: Value, offset: Value) -> None:
        """Its loads overlap, as padding may make a long run."""
        spec, places = self.spec, [first + index for index in range(_BATCH)]
        orders = [(ptx.advanced(spec.order, (place, 8)), place < spec.rows) for place in places]
        rows = [ptx.load("global", address, Int32, guard=exists)[0] for address, exists in orders]
        guards = [self._is_token(place, token) for place in places]
        vectors = [
            self._load(ptx.advanced(spec.source.address, (row, spec.source.stride), (offset, 1)), x)
            for row, x in zip(rows, guards, strict=True)
        ]
        columns = zip(sums.get(), *(ptx.unpack(x, spec.dtype) for x in vectors), strict=True)
        sums.set([sum(terms, total) for total, *terms in columns])
