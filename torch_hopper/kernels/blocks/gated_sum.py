"""`stream + gate * update`, and its backward.

    a CTA    some rows of one sample, and 256 of their columns
    a warp   every eighth of those rows, four at a time
    a lane   one vector, whose gate stays in its registers

In the backward, the warps' sums for the gate's gradient meet in shared memory, in a fixed order.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ...specs.base import ITEM_BYTES
from ...specs.blocks import kernels as specs
from ...specs.blocks.kernels import GATE_COLUMNS, GATE_ROWS_IN_FLIGHT, GATE_WARPS, VECTOR, Samples
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Value,
    cta_index,
    either,
    loop,
    minimum,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers

_SHARED_BYTES = 4 * GATE_WARPS * GATE_COLUMNS
_Spec = TypeVar("_Spec", bound=specs.GatedPass)


class _GatedPass(Kernel[_Spec]):
    shared_bytes = 0

    def _grid(self) -> tuple[Value, Value]:
        """The CTAs across a sample, and down it."""
        spec = self.spec
        return ptx.ceil_div(spec.width, GATE_COLUMNS), ptx.ceil_div(spec.rows, spec.cta_rows)

    def launch(self) -> Launch:
        across, down = self._grid()
        ctas = across * down * self.spec.samples
        resident = 2 if self.spec.stream_dtype == "float32" else 3
        return Launch(ctas, 32 * GATE_WARPS, self.shared_bytes, ctas_per_sm=resident)

    def start(self) -> list[Value]:
        """Finds this thread's place, and returns its gates."""
        spec, (across, down), gates = self.spec, self._grid(), Registers(VECTOR, Float32(0))
        rest, strip = ptx.unsigned_divmod(cta_index(), across)
        self.sample, self.part = ptx.unsigned_divmod(rest, down)
        self.first_column = strip * GATE_COLUMNS
        self._column = self.first_column + ptx.lane_index() * VECTOR
        self._end = minimum((self.part + 1) * spec.cta_rows, spec.rows)
        await_earlier_kernels()

        def load(dtype: str) -> None:
            gates.set(ptx.unpack(self.load(spec.gate, 0, dtype), dtype))

        either(spec.has_float32_gate != 0, lambda: load("float32"), lambda: load(spec.dtype))
        return gates.get()

    def steps(self) -> Iterator[list[Value]]:
        """This warp's rows."""
        first = self.part * self.spec.cta_rows + (thread_index() >> 5)
        for row in loop(first, self._end, GATE_WARPS * GATE_ROWS_IN_FLIGHT):
            yield [row + GATE_WARPS * index for index in range(GATE_ROWS_IN_FLIGHT)]

    def _place(self, tensor: Samples, row: Value, dtype: str) -> tuple[Value, Value]:
        steps = (self.sample, tensor.sample_stride), (self._column, ITEM_BYTES[dtype])
        exists = (tensor.address != 0) & (self._column < self.spec.width) & (self._end > row)
        return ptx.advanced(tensor.address, *steps, (row, tensor.stride)), exists

    def load(self, tensor: Samples, row: Value, dtype: str) -> list[Value]:
        address, exists = self._place(tensor, row, dtype)
        offsets = range(0, VECTOR * ITEM_BYTES[dtype], 16)
        return [x for at in offsets for x in ptx.load("global", address, Int32, 4, exists, at)]

    def inputs(self, rows: Sequence[Value]) -> Iterator[tuple[Value, list[Value], list[Value]]]:
        """Each row with its stream and its update. All loads come first."""
        spec = self.spec
        streams = [self.load(spec.stream, row, spec.stream_dtype) for row in rows]
        updates = [self.load(spec.update, row, spec.dtype) for row in rows]
        for row, stream, update in zip(rows, streams, updates, strict=True):
            yield row, ptx.unpack(stream, spec.stream_dtype), ptx.unpack(update, spec.dtype)

    def store(self, row: Value, values: Sequence[Value], dtype: str) -> None:
        (address, exists), words = self._place(self.spec.out, row, dtype), ptx.pack(values, dtype)
        for first in range(0, len(words), 4):
            ptx.store("global", address, words[first : first + 4], exists, 4 * first)


class ForwardKernel(_GatedPass[specs.GatedSum]):
    def run(self, maps: Maps) -> None:
        gates = self.start()
        for rows in self.steps():
            for row, stream, update in self.inputs(rows):
                self.store(row, list(map(ptx.fma, gates, update, stream)), self.spec.stream_dtype)


class BackwardKernel(_GatedPass[specs.GatedSumBackward]):
    shared_bytes = _SHARED_BYTES

    def run(self, maps: Maps) -> None:
        memory = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES)
        gates, sums = self.start(), Registers(VECTOR, Float32(0))
        for rows in self.steps():
            for row, grads, update in self.inputs(rows):
                self.store(row, list(map(operator.mul, grads, gates)), self.spec.dtype)
                sums.set(list(map(ptx.fma, grads, update, sums.get())))
        with when(self.spec.sums != 0):
            self._add_up(sums.get(), memory)

    def _add_up(self, sums: Sequence[Value], memory: Value) -> None:
        spec, thread = self.spec, thread_index()
        for first in range(0, VECTOR, 4):
            entry = memory + 4 * VECTOR * thread
            ptx.store("shared", entry, sums[first : first + 4], offset=4 * first)
        ptx.sync_threads()
        offsets = range(0, _SHARED_BYTES, 4 * GATE_COLUMNS)
        terms = [ptx.load("shared", memory + 4 * thread, Float32, offset=at)[0] for at in offsets]
        row, column = self.part * spec.samples + self.sample, self.first_column + thread
        target = ptx.advanced(spec.sums, (row, 4 * spec.width), (column, 4))
        ptx.store("global", target, [ptx.tree_reduce(operator.add, terms)], column < spec.width)
