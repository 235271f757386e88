"""The recurrence token by token, which reads and writes each state once.

Eight lanes share a row of a state, and a thread holds 32 elements of 1, 2 or 4 rows. So no warp
needs another, and there is no shared memory.
"""

import operator

from ....specs.mixers.mamba2 import Mamba2Decode
from ....specs.mixers.tensors import Rows
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, cta_index, loop, thread_index
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.wgmma import Registers
from ..sequences import Span
from .factors import load_floats, log2_rate, of_head

_THREADS, _LANES, _ELEMENTS = 128, 8, 32


class Decode(Kernel[Mamba2Decode]):
    @property
    def _cta_rows(self) -> int:
        return _THREADS * _ELEMENTS // self.spec.state_tile

    @property
    def _head_ctas(self) -> Value:
        return ptx.ceil_div(self.spec.problem.head_width, self._cta_rows)

    def launch(self) -> Launch:
        problem = self.spec.problem
        return Launch(problem.sequences.count * problem.heads * self._head_ctas, _THREADS)

    def run(self, maps: Maps) -> None:
        spec, problem, thread = self.spec, self.spec.problem, thread_index()
        entry, part = ptx.unsigned_divmod(cta_index(), self._head_ctas)
        sequence, head = ptx.unsigned_divmod(entry, problem.heads)
        group = ptx.unsigned_divmod(head, ptx.unsigned_divmod(problem.heads, problem.groups)[0])[0]
        first_row, lane = ptx.unsigned_divmod(thread, _LANES)
        offsets = range(0, self._cta_rows, _THREADS // _LANES)
        rows = [part * self._cta_rows + first_row + offset for offset in offsets]
        self._columns = [4 * lane + first for first in range(0, spec.state_tile, 4 * _LANES)]
        state = [Registers(4 * len(self._columns), Float32(0)) for _ in rows]

        def places(states: Value, row: Value) -> list[tuple[Value, Value]]:
            pitch, exists = 4 * problem.state_width, (row < problem.head_width) & (states != 0)
            first = ptx.advanced(states, (entry, pitch * problem.head_width), (row, pitch))
            return self._vectors(first, 4, exists)

        await_earlier_kernels()
        for row, values in zip(rows, state, strict=True):
            vectors = places(spec.first_state, row)
            values.set([x for at, has in vectors for x in ptx.load("global", at, Float32, 4, has)])
        span = Span.of(problem.sequences, sequence)
        rate, skip = log2_rate(problem, head), of_head(problem.d, head)
        for token in loop(0, span.length):
            keys, queries = (
                self._of_group(x, span, token, group) for x in (spec.keys, spec.queries)
            )
            source, target = (span.address(x, token, head) for x in (spec.values, spec.out))
            inputs = [
                ptx.load_element(
                    "global", ptx.advanced(source, (row, 2)), 2, row < problem.head_width
                )
                for row in rows
            ]
            (step,) = load_floats([(span.address(problem.dt, token, head), True)], problem.dt_dtype)
            decay = ptx.exp2(step * rate)
            for row, values, bits in zip(rows, state, inputs, strict=True):
                x = ptx.unpack([bits], spec.dtype)[0]
                pairs = zip(keys, values.get(), strict=True)
                values.set([ptx.fma(key, x * step, value * decay) for key, value in pairs])
                out = ptx.tree_reduce(operator.add, list(map(operator.mul, queries, values.get())))
                out = ptx.lanes_reduce(operator.add, out, _LANES) + x * skip
                address, exists = ptx.advanced(target, (row, 2)), row < problem.head_width
                ptx.store_element(
                    address, ptx.pack([out, out], spec.dtype)[0], 2, exists & (lane == 0)
                )
        for row, values in zip(rows, state, strict=True):
            for index, (address, exists) in enumerate(places(spec.last_state, row)):
                ptx.store("global", address, values.get()[4 * index : 4 * index + 4], exists)

    def _vectors(self, row: Value, size: int, exists: Value = True) -> list[tuple[Value, Value]]:
        """The address of each of the thread's vectors of four, and whether it exists."""
        width = self.spec.problem.state_width
        return [(ptx.advanced(row, (at, size)), (at < width) & exists) for at in self._columns]

    def _of_group(self, tensor: Rows, span: Span, token: Value, group: Value) -> list[Value]:
        vectors = self._vectors(span.address(tensor, token, group), 2)
        words = [
            word for at, exists in vectors for word in ptx.load("global", at, Int32, 2, exists)
        ]
        return ptx.unpack(words, self.spec.dtype)
