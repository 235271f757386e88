"""Each query's `delta = grad_out . out - grad_lse`, which every score's gradient needs."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ..common import ptx
from ..common.control import Value, select
from ..common.launch import Strided, tensor_argument


def delta_arguments(dtype: str) -> tuple:
    """grad_out, out, lse, delta, and the address of grad_lse: 0, or laid out as delta is."""
    rows = [tensor_argument(dtype, 4) for _ in ("grad_out", "out")]
    statistics = [tensor_argument("float32", 3, alignment=4) for _ in ("lse", "delta")]
    return *rows, *statistics, Int64(0)


class DeltaTensors(NamedTuple):
    grad_out: Strided
    out: Strided
    lse: Strided
    delta: Strided
    grad_lse: Int64
    width: Int32

    @classmethod
    def of(cls, tensors: Sequence[cute.Tensor], grad_lse: Int64) -> "DeltaTensors":
        grad_out, out, lse, delta = map(Strided.of, tensors)
        return cls(grad_out, out, lse, delta, grad_lse, tensors[0].shape[3])

    def start(
        self, dtype: str, value_dim: int, batch: Value, head: Value, row: Value, exists: Value
    ) -> Callable[[], tuple[Value, Value]]:
        """Start the loads of a row that four lanes share.

        The returned function stores the row's delta, and gives its log-sum-exp and delta.
        """
        quarter = ptx.lane_index() & 3
        lse = ptx.load("global", self.lse.at(batch, head) + Int64(row) * 4, Float32, guard=exists)[
            0
        ]
        target = self.delta.at(batch, head) + Int64(row) * 4
        source = self.grad_lse + (target - self.delta.address)
        grad_lse = ptx.load("global", source, Float32, guard=exists & (self.grad_lse != 0))[0]

        def read(tensor: Strided) -> list[Value]:
            address, words = tensor.at(batch, row, head) + Int64(16 * quarter), []
            for first in range(0, value_dim, 32):
                in_width = exists & (8 * quarter < self.width - first)
                words += ptx.load("global", address, Int32, 4, in_width, offset=2 * first)
            return words

        pair = read(self.grad_out), read(self.out)

        def finish() -> tuple[Value, Value]:
            products = list(map(operator.mul, *(ptx.unpack(words, dtype) for words in pair)))
            dot = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, products), 4)
            # The gradients that arrive for a query that sees nothing may be NaN.
            delta = select(lse == float("-inf"), 0.0, dot - grad_lse)
            ptx.store("global", target, [delta], exists & (quarter == 0))
            return lse, delta

        return finish
