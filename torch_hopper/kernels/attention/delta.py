"""Each query's `delta = grad_out . out - grad_lse`, which every score's gradient needs."""

import operator
from collections.abc import Callable

from ...specs.attention.kernels import AttentionGradient, Heads
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, select
from .tensors import query_index, row_address


def start_row(
    spec: AttentionGradient, batch: Value, head: Value, row: Value, exists: Value
) -> Callable[[], tuple[Value, Value]]:
    """Start the loads of a row that four lanes share.

    The returned function stores the row's delta, clears its corrections, and gives its log-sum-exp
    and delta.
    """
    quarter, index = ptx.lane_index() & 3, query_index(spec.problem, batch, head, row)
    lse = ptx.load("global", spec.lse + 4 * index, Float32, guard=exists)[0]
    has_gradient = exists & (spec.grad_lse != 0)
    grad_lse = ptx.load("global", spec.grad_lse + 4 * index, Float32, guard=has_gradient)[0]

    def read(tensor: Heads) -> list[Value]:
        address, words = row_address(tensor, batch, row, head) + Int64(16 * quarter), []
        for first in range(0, spec.value_dim, 32):
            in_width = exists & (8 * quarter < spec.out.width - first)
            words += ptx.load("global", address, Int32, 4, in_width, offset=2 * first)
        return words

    pair = read(spec.grad_out), read(spec.out)

    def finish() -> tuple[Value, Value]:
        products = list(map(operator.mul, *(ptx.unpack(words, spec.dtype) for words in pair)))
        dot = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, products), 4)
        # The gradients that arrive for a query that sees nothing may be NaN.
        delta = select(lse == float("-inf"), 0.0, dot - grad_lse)
        ptx.store("global", spec.delta + 4 * index, [delta], exists & (quarter == 0))
        ptx.store("global", spec.corrections + 8 * index, [0, 0], exists & (quarter == 0))
        return lse, delta

    return finish
