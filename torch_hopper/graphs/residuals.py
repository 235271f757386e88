"""Where a branch joins the residual stream, and where the next one leaves it."""

import math
from typing import Any

import torch

from ..blocks import linear
from ..blocks.norm import fork
from ..blocks.residual import (
    add_gated,
    add_normalised,
    fork_modulated,
    fork_sum,
    gated_sum,
    rescale,
)
from ..runtime.checks import FLOATS, HALVES
from . import views
from .linears import as_linear, either_order, rounded_input
from .nodes import FREE, Graph, Node, ancestors

_BLOCKS = "linear", "mlp"
_LEAST_RESCALED = 2**22
"""In elements. An estimate of where the faster pass repays the cast of its factor."""


def _addends(graph: Graph, node: Node) -> list[tuple[Node, Node]]:
    """Both orders of an update and a stream that has the dtype in which the sum is needed."""
    if not all(type(x) is Node and x.shape == node.shape for x in node.operands):
        return []
    # Our result is contiguous, and a write through a view may rely on another layout.
    if node.dtype not in FLOATS or not node.shape or (node.is_written and not node.is_contiguous):
        return []
    dtype, pairs = views.needed_dtype(node), []
    for first, second in either_order(node):
        update, stream = views.same(graph, first), views.same(graph, second)
        if (
            update is not stream
            and update.dtype in FLOATS
            and dtype in (stream.dtype, second.dtype)
        ):
            pairs.append((update, stream if stream.dtype is dtype else second))
    return pairs


def _norms_of(graph: Graph, x: Node) -> list[Node]:
    """Those that read it, as it is or widened."""
    found, pending = [], [x]
    while pending:
        for user in pending.pop().users:
            if user.kind in ("norm", "modulated") and views.same(graph, user.operands[1]) is x:
                found.append(user)
            elif user.kind in FREE and user.shape == x.shape:
                pending.append(user)
    return found


def _fork(graph: Graph, total: Node, stream: Node) -> Node:
    """The stream, such that the backward of its norm adds the gradient that comes this way."""
    norms = _norms_of(graph, stream) if stream.requires_grad else []
    if not norms or total in ancestors([node := norms[0]]):
        return stream
    if node.kind == "modulated":
        both = graph.call("tuple", (None, None), fork_modulated, *node.operands)
    else:
        both = graph.call("tuple", (None, None), fork, node.operands[0], stream, node.dtype)
    is_forked = graph.replace({node: graph.item(both, 0, node)})
    return graph.item(both, 1, stream) if is_forked else stream


def _branch(graph: Graph, update: Node, stream: Node) -> tuple | None:
    """A function that adds the update, and its arguments before and after the stream."""
    gate: Any = None
    for x, factor in either_order(update) if update.kind == "mul" else ():
        is_gate = type(factor) is Node and math.prod(factor.shape) < math.prod(update.shape)
        if is_gate and type(x) is Node and x.shape == update.shape:
            update, gate = views.same(graph, x), factor
            break
    if not linear.can_add(stream, update):  # type: ignore[arg-type]
        return None
    if as_linear(graph, update, _BLOCKS):
        return add_gated, (update.operands[0], rounded_input(graph, update)), (gate,)
    if gate is not None:
        return gated_sum, (), (update, gate)
    if update.kind == "norm":
        norm, x, *_ = update.operands
        return (add_normalised, (norm, x), ()) if x.dtype is update.dtype else None
    return None


def fuse_residual(graph: Graph, node: Node) -> None:
    for update, stream in _addends(graph, node):
        if _branch(graph, update, stream) is None:
            continue
        graph.sweep()
        stream = _fork(graph, node, stream)
        if found := _branch(graph, update, stream):
            function, before, after = found
            new = graph.call("fused", stream, function, *before, stream, *after)
            if views.replace_narrowed(graph, node, new):
                return


def _is_in_gemm(graph: Graph, update: Node, stream: Node) -> bool:
    """A GEMM adds an fp32 stream too, but its backward must then round the gradient first."""
    return stream.dtype is update.dtype and as_linear(graph, update, _BLOCKS) is not None


def fuse_sum_and_norm(graph: Graph, node: Node, *, is_last_chance: bool) -> None:
    norms = [x for x in _norms_of(graph, node) if x.kind == "norm"]
    # Our backward reads the sum, where under autocast PyTorch's may read a copy.
    if not norms or node.is_written or views.needed_dtype(node) is not node.dtype:
        return
    pairs = sorted(_addends(graph, node), key=lambda pair: pair[0].dtype is torch.float32)
    if not is_last_chance:
        pairs = [x for x in pairs if as_linear(graph, x[0], _BLOCKS) and not _is_in_gemm(graph, *x)]
    if pairs:
        (update, stream), norm = pairs[0], norms[0]
        operands = norm.operands[0], update, _fork(graph, node, stream), norm.dtype
        both = graph.call("tuple", (None, None), fork_sum, *operands)
        graph.replace({norm: graph.item(both, 0, norm), node: graph.item(both, 1, node)})


def replace_rescaling(graph: Graph, node: Node) -> None:
    """Of a whole stream, by a constant that lies on the device."""
    if not (graph.takes_lone_calls and node.dtype in HALVES and node.is_contiguous):
        return
    for x, factor in either_order(node):
        is_constant = type(factor) is Node and not factor.requires_grad and factor.dtype in FLOATS
        is_stream = type(x) is Node and (x.shape, x.dtype) == (node.shape, node.dtype)
        is_large = math.prod(node.shape) >= _LEAST_RESCALED
        if is_constant and is_stream and is_large and math.prod(factor.shape) == 1:
            graph.replace({node: graph.call("fused", node, rescale, x, factor)})
            return
