"""Adds the backward kernel's sums, in a fixed order, and rounds them.

A CTA takes 32 columns of one parameter. Its threads divide the sums into 32 interleaved parts.
"""

import operator

from ...specs.norm.kernels import NormParameterGradients
from ..common import ptx
from ..common.dsl import Float32, cta_index, loop, select, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers

_COLUMNS, _PARTS, _LOADS = 32, 32, 5
_SHARED_BYTES = 4 * _COLUMNS * _PARTS


class ParameterGradients(Kernel[NormParameterGradients]):
    def launch(self) -> Launch:
        grid = ptx.ceil_div(self.spec.width, _COLUMNS), self.spec.parameters
        return Launch(grid, _COLUMNS // 4 * _PARTS, _SHARED_BYTES)

    def run(self, maps: Maps) -> None:
        spec, memory = self.spec, Arena(size=_SHARED_BYTES).take(_SHARED_BYTES)
        count, width, pitch = spec.clusters, spec.width, 4 * ((spec.width + 7) & -8)
        cta, parameter, thread = cta_index(), cta_index(1), thread_index()
        part, piece = ptx.unsigned_divmod(thread, _COLUMNS // 4)
        column, totals = cta * _COLUMNS + 4 * piece, Registers(4, Float32(0))
        await_earlier_kernels()
        for first in loop(part, count, _PARTS * _LOADS):
            rows = [first + index * _PARTS for index in range(_LOADS)]
            loaded = [
                ptx.load(
                    "global",
                    ptx.advanced(
                        spec.sums, (row * spec.parameters + parameter, pitch), (column, 4)
                    ),
                    Float32,
                    4,
                    (row < count) & (column < width),
                )
                for row in rows
            ]
            totals.set(
                [sum(terms[1:], terms[0]) for terms in zip(totals.get(), *loaded, strict=True)]
            )
        ptx.store("shared", memory + 16 * thread, totals.get())
        ptx.sync_threads()
        address, dtype_index = (
            select(parameter == 0, *pair)
            for pair in zip(spec.grad_weight, spec.grad_bias, strict=True)
        )
        column = cta * _COLUMNS + thread
        with when((thread < _COLUMNS) & (column < width) & (address != 0)):
            first_part = memory + 4 * thread
            terms = [
                ptx.load("shared", first_part, Float32, offset=4 * _COLUMNS * i)[0]
                for i in range(_PARTS)
            ]
            ptx.store_rounded(address, column, ptx.tree_reduce(operator.add, terms), dtype_index)
