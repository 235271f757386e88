"""Attention that is spelt out: `dropout(softmax(scale * q @ k.T + bias)) @ v`.

The heads may have a dimension of their own, or be a part of the batch, and change between the two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.attention.prepared import without_repeats
from . import views
from .attention import our_sdpa
from .linears import either_order, scaled
from .nodes import FREE, Graph, Node


class _Scores(NamedTuple):
    product: Node
    scale: float
    terms: tuple[tuple[Node, Node], ...] = ()
    """Each that is added to the product, with the sum that it broadcasts to."""


def is_softmax(node: Node) -> bool:
    """Perhaps reshaped, cast or behind dropout."""
    is_passed = node.kind in (*FREE, "dropout")
    return is_softmax(node.operands[0]) if is_passed else node.kind == "softmax"


def _source(graph: Graph, node: Node) -> Node:
    """What computes the same matrices in the same order, or else the node itself."""
    place = views.locate(graph, node)
    is_same = place.is_whole() and place.base.shape[-2:] == node.shape[-2:]
    return place.base if is_same and len(place.base.shape) in (3, 4) else node


def _uncast(graph: Graph, node: Node, dtype: torch.dtype) -> Node:
    node = _source(graph, node)
    return _source(graph, node.operands[0]) if node.kind == "cast" and node.dtype is dtype else node


def _scores(graph: Graph, node: Node) -> _Scores | None:
    node = _source(graph, node)
    if node.kind == "matmul":
        _, _, factor, addend = node.operands
        return _Scores(node, factor, () if addend is None else ((addend, node),))
    for x, term in either_order(node) if node.kind == "add" else ():
        is_sum = type(x) is type(term) is Node and x.shape == node.shape
        if is_sum and (found := _scores(graph, x)):
            return found._replace(terms=(*found.terms, (term, node)))
    x, factor = scaled(graph, node)
    found = None if x is node else _scores(graph, x)
    return found._replace(scale=found.scale * factor) if found and not found.terms else None


def _with_heads(graph: Graph, x: Node, whole: Node, heads: Any) -> Node:
    """Of what broadcasts to `whole`, where the heads of that are a part of its batch."""
    if len(whole.shape) == 4 or len(x.shape) < 3:
        return x
    is_shared = graph.hint(x.shape[0]) == 1
    return views.view(graph, Tensor.unflatten, x, 0, (-1, 1 if is_shared else int(heads)))


def _bias(terms: list[Tensor], hidden: Tensor | None, is_infinite: bool) -> Tensor:
    """Where a finite score hides a whole row, that row gives all keys the same weight."""
    bias: Any = sum(terms[1:], terms[0]) if terms else None
    if hidden is None:
        return bias
    if not is_infinite:
        is_blind = hidden.all(-1, keepdim=True)
        hidden, bias = hidden & ~is_blind, bias if bias is None else bias.where(~is_blind, 0)
    return ~hidden if bias is None else bias.where(~hidden, -torch.inf)


def _without_blind_rows(q: Tensor, hidden: Tensor) -> Tensor:
    """Their scores are then equal, and pass no gradient."""
    return q.masked_fill(hidden.all(-1, keepdim=True), 0)


def _copy(x: Tensor) -> Tensor:
    return without_repeats(x).clone().expand(x.shape)


def _unshared(graph: Graph, x: Node, copy: Callable = torch.clone) -> Node:
    """Whoever holds its memory may still write it: PyTorch keeps no addend for the backward, and
    `matmul` keeps a copy of a strided view."""
    base = views.locate(graph, x).base
    is_shared = base.kind == "input" or views.is_shown(base)
    return graph.call("pointwise", x, copy, x) if is_shared else x


def replace_spelt_attention(graph: Graph, node: Node) -> None:
    """If nothing else reads its weights."""
    (weights, v, factor, addend), options = node.operands, {}
    if (weights := _uncast(graph, weights, node.dtype)).kind == "dropout" and graph.joins_dropout:
        weights, options["dropout_p"] = weights.operands
    if (weights := _uncast(graph, weights, node.dtype)).kind != "softmax" or factor != 1 or addend:
        return
    last = _source(graph, weights.operands[0])
    x, hidden, is_infinite = last.operands if last.kind == "masked" else (last, None, True)
    if not (scores := _scores(graph, x)) or scores.product.dtype is not node.dtype:
        return
    product, scale, terms = scores
    steps = product, node, last, *(whole for _, whole in terms)
    batches = [step.shape[:2] for step in steps if len(step.shape) == 4]
    is_alike = all(batch == batches[0] for batch in batches)
    if scale <= 0 or not is_alike or any(len(step.shape) not in (3, 4) for step in steps):
        return
    heads = batches[0][1] if batches else 1
    q, k = [_with_heads(graph, x, product, heads) for x in product.operands[:2]]
    k, v = views.view(graph, Tensor.transpose, k, 2, 3), _with_heads(graph, v, node, heads)
    q, k, v = [_unshared(graph, x) if node.requires_grad else x for x in (q, k, v)]
    addends = [_with_heads(graph, *term, heads) for term in terms]
    hidden = hidden and _with_heads(graph, hidden, last, heads)
    if hidden or len(addends) > 1:
        addends = [graph.call("fused", last, _bias, addends, hidden, is_infinite)]
    elif node.requires_grad:
        addends = [_unshared(graph, x, _copy) for x in addends]
    q = q if is_infinite else graph.call("fused", q, _without_blind_rows, q, hidden)
    options |= {"attn_mask": addends[0] if addends else None, "scale": scale}
    if new := our_sdpa(graph, node, q, k, v, options):
        new = new if len(node.shape) == 4 else views.view(graph, Tensor.flatten, new, 0, 1)
        if views.is_shown(node):  # it may then be written, and our backward reads it
            new = graph.call("pointwise", new, torch.clone, new)
        graph.replace({node: views.laid_out_like(graph, node, new)})
