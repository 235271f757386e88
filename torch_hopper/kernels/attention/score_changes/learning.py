"""Adds the gradients of a block's logits to that of a tensor which was added to them."""

import operator
from collections.abc import Sequence

from ...common import ptx
from ...common.dsl import Boolean, Value, instruction


def add_gradient(
    address: Value, terms: Sequence[Value], by_query: bool, by_key: bool, exists: Value = True
) -> None:
    """To one float. Lanes that differ only in a position that the address ignores add as one."""
    total, lane, is_first = ptx.tree_reduce(operator.add, terms), ptx.lane_index(), Boolean(True)
    if not by_key:
        total, is_first = ptx.lanes_reduce(operator.add, total, 4), lane & 3 == 0
    if not by_query:
        total, is_first = ptx.lanes_reduce(operator.add, total, 32, 4), is_first & (lane < 4)
    instruction(
        "@$2 red.global.add.f32 [$0], $1;", address, total, is_first & exists & ~(total == 0)
    )
