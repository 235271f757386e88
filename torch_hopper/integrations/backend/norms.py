"""A residual and its norm. Inductor keeps any norm that it can fuse with more than that."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...functional.norm import add_layer_norm, add_rms_norm
from ...runtime.checks import HALVES
from .attention import SOURCES, multi_head_call
from .effects import can_merge, is_written_after
from .graph import (
    RESHAPES,
    arguments,
    constant,
    erase_unused,
    example,
    half_result,
    hint,
    insert,
    is_call,
    only_reader,
    readers,
    takes_ours,
)
from .layers import addends, as_linear

_CASTS = "to", "type_as", "bfloat16", "half"
_MAX_WIDTH = 32_768
"""Wider rows need a cluster, which not every device has."""


def fuse_residual(node: Node) -> None:
    fused: Callable
    if is_call(node, F.layer_norm, torch.layer_norm):
        call = arguments(node, "input normalized_shape weight bias eps", eps=1e-5)
        fused, parameters = add_layer_norm, [call["weight"], call["bias"]]
    elif is_call(node, F.rms_norm, torch.rms_norm):
        call = arguments(node, "input normalized_shape weight eps")
        fused, parameters = add_rms_norm, [call["weight"]]
    else:
        return
    total, shape, eps = call["input"], call["normalized_shape"], constant(call["eps"])
    pair = next((pair for pair in addends(total) if _is_stored(pair[0])), None)
    result = example(node)
    if not pair or result is None or not takes_ours(node) or isinstance(eps, Node):
        return
    is_last_dimension = isinstance(shape, tuple | list) and len(shape) == 1
    roundings = {} if result.dtype in HALVES else dict(_roundings(node))
    dtypes = {result.dtype} if result.dtype in HALVES else set(roundings.values())
    if not is_last_dimension or len(dtypes) != 1 or not dtypes <= {*HALVES}:
        return
    # Without a gradient or another reader, Inductor would not even store the sum.
    is_sum_needed = result.requires_grad or not only_reader(total)
    is_ready = all(parameter is None or parameter < total for parameter in parameters)
    fits = 0 < hint(result.shape[-1]) <= _MAX_WIDTH
    # Our backward reads the sum, where under autocast PyTorch's may read a copy.
    is_kept = not is_written_after(total, total)
    if is_sum_needed and is_kept and is_ready and fits and can_merge([total, node]):
        values = result.to(*dtypes), total.meta["example_value"]
        both = insert(total, values, fused, *pair, *parameters, eps=eps, out_dtype=values[0].dtype)
        for index, old in enumerate((node, total)):
            old.replace_all_uses_with(insert(total, values[index], operator.getitem, both, index))
        erase_unused([total, node])
        for cast in (reader for reader in roundings if is_call(reader, *_CASTS)):
            _keep_copying(cast)


def _keep_copying(cast: Node) -> None:
    """It now returns its input. Inductor drops the copy wherever nothing can tell."""
    copy = insert(cast.next, cast.meta["example_value"], torch.clone, cast)
    cast.replace_all_uses_with(copy, lambda user: user is not copy)


def _is_stored(branch: Node) -> bool:
    """Whether it is 16 bits in memory anyway, and not a pointwise op's that could join the norm."""
    is_input = branch.op == "placeholder" and half_result(branch) is not None
    return is_input or as_linear(branch) is not None


def _roundings(node: Node) -> Iterator[tuple[Node, torch.dtype | None]]:
    """Each reader of an fp32 value, with the dtype that it rounds to first, or else None."""
    for reader in readers(node):
        result: Any = reader.meta.get("example_value")
        is_first = reader.args[:1] == (node,) and node not in reader.args[1:]
        if is_first and _only_moves(reader, result):
            yield from _roundings(reader)
        elif is_first and (as_linear(reader) or is_call(reader, *_CASTS)):
            yield reader, result.dtype
        elif (call := multi_head_call(reader)) and node in map(call.get, SOURCES):
            yield reader, result[0].dtype
        else:
            yield reader, None


def _only_moves(node: Node, result: Any) -> bool:
    """`view` may also change the dtype."""
    is_move = is_call(node, *RESHAPES, "transpose", "permute", operator.getitem)
    return is_move and isinstance(result, Tensor) and result.dtype == torch.float32
