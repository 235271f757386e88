"""Computes an activation, or the gradient of its input, as it quantises. No 16-bit copy is made."""

from ...specs.gemm.parts import GATED
from ...specs.quantize.kernels import QuantizeActivation
from ..common import ptx
from ..common.dsl import Float32, Value, select
from ..gemm.activations import differentiate
from .tiles import Tiles

_ROWS_IN_FLIGHT = 4
"""All 8 rows of three inputs would not fit the registers."""


class ActivationTiles(Tiles[QuantizeActivation]):
    def values(self, source: Value, row: Value, column: Value) -> list[list[Value]]:
        spec, exists, is_gated = (
            self.spec,
            column < self.spec.columns,
            self.spec.activation in GATED,
        )
        is_up = column >= spec.hidden
        column -= select(is_up, spec.hidden, 0)
        inputs = [(spec.grad.address, spec.grad.stride)] * spec.is_gradient
        inputs += [
            (ptx.advanced(source, (spec.hidden, 2 * half)), spec.source_stride)
            for half in range(1 + is_gated)
        ]
        # The gradient of the second half does not depend on that half.
        guards = [exists, exists, exists & ~is_up]

        def result(*element: Value) -> Value:
            if not spec.is_gradient:
                return differentiate(spec.activation, Float32(0), *element)[-1]
            gradients = differentiate(spec.activation, *element)
            return select(is_up, gradients[1], gradients[0]) if is_gated else gradients[0]

        rows: list[list[Value]] = []
        for first in range(0, 8, _ROWS_IN_FLIGHT):
            loaded = [
                [
                    self.load(*matrix, row + first + i, column, guard)
                    for matrix, guard in zip(inputs, guards, strict=False)
                ]
                for i in range(_ROWS_IN_FLIGHT)
            ]
            for vectors in loaded:
                rows.append(
                    list(map(result, *(ptx.unpack(words, spec.dtype) for words in vectors)))
                )
        return rows
