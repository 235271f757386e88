"""A kernel that passes over the pixels. A thread keeps its channels."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from ....specs.base import ITEM_BYTES
from ....specs.conv.group_norm import COEFFICIENTS, LOADS, THREADS, VECTOR, Sweeping
from ....specs.gemm.parts import Matrix
from ...common import ptx
from ...common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    cta_count,
    cta_index,
    loop,
    select,
    thread_index,
    when,
)
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.shared import Arena
from ...common.wgmma import Registers

_Spec = TypeVar("_Spec", bound=Sweeping)


class Pixel(NamedTuple):
    """So many of the CTA's rows after a `first`, which alone takes a register."""

    first: Value
    row: int = 0


class SweepKernel(Kernel[_Spec]):
    sums_per_channel = 0
    """One that sums runs backwards."""

    @property
    def _shared_bytes(self) -> int:
        return 4 * self.sums_per_channel * VECTOR * THREADS

    @property
    def _words(self) -> int:
        return VECTOR * ITEM_BYTES[self.spec.dtype] // 4

    def launch(self) -> Launch:
        sweep = self.spec.sweep
        ctas = sweep.images * sweep.chunks * sweep.slabs
        return Launch(ctas, THREADS, self._shared_bytes, ctas_per_sm=self.spec.ctas_per_sm())

    def run(self, maps: Maps) -> None:
        sweep = self.spec.sweep
        cta = cta_count() - 1 - cta_index() if self.sums_per_channel else cta_index()
        self.part, slab = ptx.unsigned_divmod(cta, sweep.slabs)
        self.image, self._chunk = ptx.unsigned_divmod(self.part, sweep.chunks)
        self._row, lane = ptx.unsigned_divmod(thread_index(), sweep.lanes)
        self._first_channel = slab * sweep.lanes * VECTOR
        self.channel = self._first_channel + lane * VECTOR
        self._is_active = (self._row < sweep.rows) & (self.channel < sweep.channels)
        await_earlier_kernels()
        self.compute()

    def compute(self) -> None:
        raise NotImplementedError

    def coefficient(self, name: str) -> list[Value]:
        """Of this thread's channels."""
        row = self.image * len(COEFFICIENTS) + COEFFICIENTS.index(name)
        return self.per_channel(self.spec.coefficients, row)

    def per_channel(self, table: Value, row: Value) -> list[Value]:
        address = ptx.advanced(table, (row, 4 * self.spec.sweep.channels), (self.channel, 4))
        return ptx.load("global", address, Float32, VECTOR, self._is_active)

    @property
    def first_pixel(self) -> Value:
        """Of the CTA's."""
        return self._chunk * self.spec.sweep.rows * LOADS

    def batches(self) -> Iterator[list[Pixel]]:
        """A run-time loop over this thread's pixels, so many at a time as fit its registers."""
        sweep, count = (
            self.spec.sweep,
            2 * LOADS // self._words,
        )
        steps = select(self._is_active, ptx.ceil_div(sweep.steps - self._chunk, sweep.chunks), 0)
        for turn in loop(0, steps):
            turn = steps - 1 - turn if self.sums_per_channel else turn
            first = self.first_pixel + turn * (sweep.chunks * sweep.rows * LOADS) + self._row
            for start in range(0, LOADS, count):
                yield [Pixel(first, index) for index in range(start, start + count)]

    def exists(self, pixel: Pixel) -> Value:
        return pixel.row * self.spec.sweep.rows < self.spec.sweep.pixels - pixel.first

    def _address(self, matrix: Matrix, pixel: Pixel) -> Value:
        steps = (self.image, matrix.batch_stride), (self.channel, ITEM_BYTES[self.spec.dtype])
        origin, stride = ptx.advanced(matrix.address, *steps), Int32(matrix.stride)
        first = ptx.compute("mad.wide.u32", Int64, pixel.first, stride, origin)
        return ptx.compute("mad.wide.u32", Int64, pixel.row * self.spec.sweep.rows, stride, first)

    def load(self, matrix: Matrix, pixel: Pixel, otherwise: Sequence[Value] = ()) -> list[Value]:
        """Packed. Past the last pixel, they are zeros or `otherwise`."""
        words = otherwise or [Int32(0)] * self._words
        guard = self.exists(pixel) & self._is_active
        return ptx.load_over("global", self._address(matrix, pixel), words, guard)

    def floats(self, words: Sequence[Value]) -> list[Value]:
        return ptx.unpack(words, self.spec.dtype)

    def store(self, matrix: Matrix, pixel: Pixel, values: Sequence[Value]) -> None:
        words = ptx.pack(values, self.spec.dtype)
        ptx.store("global", self._address(matrix, pixel), words, self.exists(pixel))

    def in_first_row(self, values: Sequence[Value]) -> list[Value]:
        """So that they are their own totals."""
        return [select(self._row == 0, value, 0.0) for value in values]

    @contextmanager
    def totals(self, *sums: Sequence[Value]) -> Iterator[tuple[Value, list[Value]]]:
        """Adds the CTA's rows. The body runs in a thread for each channel, with its totals."""
        sweep, size = self.spec.sweep, 4 * self.sums_per_channel
        memory = Arena(size=self._shared_bytes).take(self._shared_bytes)
        for index, terms in enumerate(zip(*sums, strict=True)):
            ptx.store(
                "shared", memory + thread_index() * (VECTOR * size), terms, offset=index * size
            )
        ptx.sync_threads()
        width, channel = sweep.lanes * VECTOR, self._first_channel + thread_index()
        with when((thread_index() < width) & (channel < sweep.channels)):
            totals = Registers(len(sums), Float32(0))
            for row in loop(0, sweep.rows):
                address = memory + (row * width + thread_index()) * size
                of_row = ptx.load("shared", address, Float32, len(sums))
                totals.set(map(operator.add, totals.get(), of_row))
            yield channel, totals.get()
