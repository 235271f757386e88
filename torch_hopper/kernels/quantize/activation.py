"""Computes an activation, or the gradient of its input, as it quantises. No 16-bit copy is made.

The gradients of a gate's halves share their inputs and their sigmoid. So where it can, a CTA gives
a tile of each. The second waits in shared memory, where each thread has slots of its own.
"""

from collections.abc import Sequence

from ...specs.gemm.parts import GATED
from ...specs.quantize.kernels import THREADS, TILE, QuantizeActivation
from ..common import ptx
from ..common.dsl import Float32, Value, select, thread_index
from ..gemm.activations import differentiate
from .tiles import Tiles

_ROWS_IN_FLIGHT = 4
"""All 8 rows of three inputs would not fit the registers."""
_WAITING_BYTES = 4 * TILE * TILE


class ActivationTiles(Tiles[QuantizeActivation]):
    def __init__(self, spec: QuantizeActivation) -> None:
        super().__init__(spec)
        self.shared_bytes += _WAITING_BYTES * spec.takes_both_halves

    @property
    def tiles_across(self) -> Value:
        return super().tiles_across >> 1 if self.spec.takes_both_halves else super().tiles_across

    def _matrices(self, source: Value) -> list[tuple[Value, Value]]:
        """The address and the stride of any gradient, and of each half."""
        spec, halves = self.spec, range(1 + (self.spec.activation in GATED))
        return [(spec.grad.address, spec.grad.stride)] * spec.is_gradient + [
            (ptx.advanced(source, (spec.hidden, 2 * half)), spec.source_stride) for half in halves
        ]

    def inputs(self, source: Value, row: Value, column: Value) -> list[Value]:
        column -= select(column >= self.spec.hidden, self.spec.hidden, 0)
        return [
            ptx.advanced(at, (row, stride), (column, 2)) for at, stride in self._matrices(source)
        ]

    def unpacked(self, words: list[Value]) -> list[Value]:
        """Its `vectors` are computed, and stay fp32."""
        return words

    def vectors(self, source: Value, row: Value, column: Value) -> list[list[Value]]:
        spec, exists = self.spec, column < self.spec.columns
        has_choice = spec.is_gradient and spec.activation in GATED and not spec.takes_both_halves
        is_up, guards = column >= spec.hidden, [exists] * 3
        if has_choice:  # the gradient of the second half does not depend on that half
            column, guards[2] = column - select(is_up, spec.hidden, 0), exists & ~is_up
        if spec.takes_both_halves:
            self._slots = self.arena.take(_WAITING_BYTES) + 16 * thread_index()

        rows: list[list[Value]] = []
        for first in range(0, 8, _ROWS_IN_FLIGHT):
            loaded = [
                [
                    self.load(*matrix, row + first + i, column, guard)
                    for matrix, guard in zip(self._matrices(source), guards, strict=False)
                ]
                for i in range(_ROWS_IN_FLIGHT)
            ]
            for vectors in loaded:
                results = self._results([ptx.unpack(words, spec.dtype) for words in vectors])
                if spec.takes_both_halves:
                    for at, quad in zip(
                        _offsets(len(rows)), (results[1][:4], results[1][4:]), strict=True
                    ):
                        ptx.store("shared", self._slots, quad, offset=at)
                if has_choice:
                    results = [
                        [select(is_up, *pair) for pair in zip(results[1], results[0], strict=True)]
                    ]
                rows.append(results[0])
        return rows

    def _results(self, vectors: list[list[Value]]) -> list[list[Value]]:
        """The activation, or else the gradient of each half."""
        name, elements = self.spec.activation, zip(*vectors, strict=True)
        if not self.spec.is_gradient:
            return [[differentiate(name, Float32(0), *element)[-1] for element in elements]]
        return list(map(list, zip(*(differentiate(name, *x)[:-1] for x in elements), strict=True)))

    def quantize(self, rows: list[list[Value]], tile: Sequence[Value]) -> None:
        super().quantize(rows, tile)
        if self.spec.takes_both_halves:
            ptx.sync_threads()  # the entries are used again
            rows = [
                [
                    x
                    for at in _offsets(row)
                    for x in ptx.load("shared", self._slots, Float32, 4, offset=at)
                ]
                for row in range(8)
            ]
            super().quantize(rows, (tile[0], tile[1] + self.tiles_across))


def _offsets(row: int) -> tuple[int, int]:
    """Of the two slots of one of a thread's rows."""
    return 32 * THREADS * row, 32 * THREADS * row + 16 * THREADS
