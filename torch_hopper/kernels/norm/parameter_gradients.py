"""Adds the backward kernel's sums, in a fixed order, and rounds them.

A block takes 32 columns of one parameter. Its threads divide the sums into 32 interleaved parts.
"""

import operator
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.base import FLOATS, ITEM_BYTES
from ...specs.norm import NormParameterGradients
from ..common import ptx
from ..common.control import Value, loop, select, when
from ..common.launch import Strided, await_earlier_kernels, device, host, tensor_argument
from ..common.shared import Arena
from ..common.wgmma import Registers

_COLUMNS, _PARTS, _LOADS = 32, 32, 5
_SHARED_BYTES = 4 * _COLUMNS * _PARTS


class ParameterGradients:
    def __init__(self, spec: NormParameterGradients) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        """The sums, the width, and for weight and bias an address or 0 and an index in FLOATS."""
        return tensor_argument("float32", 3), Int32(0), ((Int64(0), Int32(0)), (Int64(0), Int32(0)))

    @host
    def __call__(self, sums: cute.Tensor, width: Int32, targets: tuple, stream: Any) -> None:
        self.norm_parameter_gradients(Strided.of(sums), sums.shape[0], width, targets).launch(
            grid=(ptx.ceil_div(width, _COLUMNS), sums.shape[1]),
            block=_COLUMNS // 4 * _PARTS,
            smem=_SHARED_BYTES,
            stream=stream,
            use_pdl=True,
        )

    @device
    def norm_parameter_gradients(
        self, sums: Strided, count: Int32, width: Int32, targets: tuple
    ) -> None:
        memory = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES)
        (block, parameter, _), thread = cute.arch.block_idx(), ptx.thread_index()
        part, piece = ptx.unsigned_divmod(thread, _COLUMNS // 4)
        column, totals = block * _COLUMNS + 4 * piece, Registers(4, Float32(0))
        await_earlier_kernels()
        for first in loop(part, count, _PARTS * _LOADS):
            rows = [first + index * _PARTS for index in range(_LOADS)]
            loaded = [
                ptx.load(
                    "global",
                    sums.at(row, parameter) + Int64(4 * column),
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
        ptx.instruction("bar.sync 0;")
        address, dtype_index = (
            select(parameter == 0, *pair) for pair in zip(*targets, strict=True)
        )
        column = block * _COLUMNS + thread
        with when((thread < _COLUMNS) & (column < width) & (address != 0)):
            own = memory + 4 * thread
            terms = [
                ptx.load("shared", own, Float32, offset=4 * _COLUMNS * i)[0] for i in range(_PARTS)
            ]
            _store_rounded(address, column, ptx.tree_reduce(operator.add, terms), dtype_index)


def _store_rounded(address: Value, column: Value, value: Value, dtype_index: Value) -> None:
    for index, dtype in enumerate(FLOATS):
        with when(dtype_index == index):
            text = f"st.global.b{8 * ITEM_BYTES[dtype]} [$0], $1;"
            ptx.instruction(
                text,
                address + Int64(column * ITEM_BYTES[dtype]),
                ptx.pack([value, value], dtype)[0],
            )
