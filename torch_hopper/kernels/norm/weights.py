"""A thread's weights in the backward: floats with their offset, kept where there is room."""

from collections.abc import Sequence

from ...specs.norm.kernels import MAX_THREADS
from ..common import ptx
from ..common.dsl import Float32, Value
from ..common.wgmma import Registers
from .rows import RowPart


class Weights:
    def __init__(self, part: RowPart, address: Value, home: str, memory: Value) -> None:
        self._part, self._address, self._home = part, address, home
        self._slots = memory + 16 * part.thread
        if home != "global":
            self._kept = self._load(range(len(part.offsets)))
        if home == "shared":
            for first in range(0, len(self._kept), 4):
                quad = self._kept[first : first + 4]
                ptx.store("shared", self._slots, quad, offset=4 * first * MAX_THREADS)

    def _load(self, indices: Sequence[int]) -> list[Value]:
        part, remaining = self._part, self._part.remaining(0)
        weights = Registers(len(indices) * part.vector, Float32(0))
        part.with_parameter_dtype(
            lambda dtype: weights.set(
                [w for i in indices for w in part.parameter(self._address, dtype, remaining, i)]
            )
        )
        return [w + part.problem.weight_offset for w in weights.get()]

    def _vector(self, index: int) -> list[Value]:
        start, stop = index * self._part.vector, (index + 1) * self._part.vector
        if self._home == "registers":
            return self._kept[start:stop]
        if self._home == "global":
            return self._load([index])
        quads = (
            ptx.load("volatile.shared", self._slots, Float32, 4, offset=4 * first * MAX_THREADS)
            for first in range(start, stop, 4)
        )
        return [weight for quad in quads for weight in quad]

    def times(self, index: int, values: Sequence[Value]) -> list[Value]:
        """Weights the thread's n-th vector."""
        return [value * w for value, w in zip(values, self._vector(index), strict=True)]
