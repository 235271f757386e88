"""Norms: spelt out by hand, between casts, and with a scale and a shift for each sample."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..blocks.norm import Norm, normalise
from ..blocks.residual import modulate
from ..runtime.checks import FLOATS
from ..specs.norm.kernels import MAX_WIDTH
from . import views
from .linears import either_order
from .nodes import Graph, Node

_PYTORCHS = F.layer_norm, torch.layer_norm, F.rms_norm, torch.rms_norm


def _as_norm(graph: Graph, node: Node, norm: Norm, x: Node) -> bool:
    weight, bias = [views.same(graph, part) for part in norm[:2]]
    dtype, norm = views.needed_dtype(node), norm._replace(weight=weight, bias=bias)
    new = graph.call("norm", (node.shape, dtype), normalise, norm, views.same(graph, x), dtype)
    return views.replace_narrowed(graph, node, new)


def _number_beside(graph: Graph, node: Any, kind: str) -> tuple[Any, Any]:
    """The node and the number that it adds or multiplies."""
    found = views.of_kind(graph, node, kind)
    pairs = (pair for pair in either_order(found) if type(pair[1]) is not Node) if found else ()
    return next(iter(pairs), (None, None))


def _mean_square(graph: Graph, node: Any, x: Node) -> float | None:
    """The epsilon, if it is that plus the mean square of `x`."""
    mean, eps = _number_beside(graph, node, "add")
    mean = views.of_kind(graph, mean, "mean")
    square = mean and views.of_kind(graph, mean.operands[0], "pow", "mul")
    factors = square and tuple(views.same(graph, factor) for factor in square.operands)
    is_square = square and factors == ((x, 2) if square.kind == "pow" else (x, x))
    return eps if is_square and eps >= 0 else None


def fuse_spelt_norm(graph: Graph, node: Node) -> None:
    """`x * rsqrt(mean(x * x) + eps)`, also with a division, and on `x - mean(x)`."""
    for x, factor in either_order(node)[: 1 + (node.kind == "mul")]:
        root = views.of_kind(graph, factor, "rsqrt", "sqrt", "pow")
        if root is None or type(x) is not Node or x.shape != node.shape or x.dtype not in FLOATS:
            continue
        power = {"rsqrt": -0.5, "sqrt": 0.5}.get(root.kind, root.operands[-1])
        x = views.same(graph, x)
        eps = _mean_square(graph, root.operands[0], x)
        if eps is None or power != (-0.5 if node.kind == "mul" else 0.5) or x.shape[-1] > MAX_WIDTH:
            continue
        mean = views.of_kind(graph, x.operands[1], "mean") if x.kind == "sub" else None
        uncentred: Any = mean and views.same(graph, mean.operands[0])
        is_centred = bool(mean) and uncentred is views.same(graph, x.operands[0])
        _as_norm(graph, node, Norm(None, None, is_centred, eps), uncentred if is_centred else x)
        return


def _is_vector(value: Any, norm: Node) -> bool:
    return type(value) is Node and value.shape == norm.shape[-1:] and value.dtype in FLOATS


def fuse_parameter(graph: Graph, node: Node) -> None:
    """A weight or a bias that comes after the norm."""
    for first, vector in either_order(node):
        found = views.of_kind(graph, first, "norm")
        if found is None or not _is_vector(vector, found):
            continue
        norm, x, *_ = found.operands
        if node.kind == "add" and norm.is_centred and norm.bias is None:
            _as_norm(graph, node, norm._replace(bias=vector), x)
        elif node.kind == "mul" and norm.weight is None and norm.bias is None:
            weight, offset = _number_beside(graph, vector, "add")
            if weight is None or norm.is_centred:
                weight, offset = vector, 0.0
            _as_norm(graph, node, norm._replace(weight=weight, weight_offset=float(offset)), x)
        return


def _is_shared(value: Any, x: Node) -> bool:
    """Whether it is a tensor that several of x's rows share."""
    is_float = type(value) is Node and value.dtype in FLOATS
    return is_float and math.prod(value.shape) < math.prod(x.shape)


def _scale_in(graph: Graph, factor: Any) -> Node | None:
    """If it is one plus that, also where the sum gets further dimensions only afterwards."""
    if type(factor) is not Node:
        return None
    scale, one = _number_beside(graph, factor, "add")
    if one == 1:
        return scale
    place = views.locate(graph, factor)
    scale, one = _number_beside(graph, place.base, "add")
    if one != 1 or not place.is_whole():
        return None
    has_middle = len(factor.shape) == 3 and factor.shape[::2] == scale.shape
    return views.view(graph, torch.unsqueeze, scale, 1) if has_middle else None


def fuse_modulation(graph: Graph, node: Node) -> None:
    """`norm(x) * (1 + scale) + shift`, or the same without a shift."""
    for product, shift in either_order(node) if node.kind == "add" else [(node, None)]:
        product = views.of_kind(graph, product, "mul")
        for first, factor in either_order(product) if product else ():
            found = views.of_kind(graph, first, "norm")
            scale = _scale_in(graph, factor) if found else None
            if scale is None or found.shape != node.shape or not _is_shared(scale, found):
                continue
            if shift is None or _is_shared(shift, found):
                dtype, (norm, x, *_) = views.needed_dtype(node), found.operands
                operands = norm, views.same(graph, x), scale, shift, dtype
                new = graph.call("modulated", (node.shape, dtype), modulate, *operands)
                views.replace_narrowed(graph, node, new)
                return


def fuse_casts(graph: Graph, node: Node) -> None:
    """The kernels read and write any dtype."""
    norm, x, *_ = node.operands
    has_casts = views.needed_dtype(node) is not node.dtype
    tensors = filter(None, (x, *norm[:2]))
    has_casts = has_casts or any(views.same(graph, t).dtype is not t.dtype for t in tensors)
    if has_casts or (node.call.function in _PYTORCHS and graph.takes_lone_calls):
        _as_norm(graph, node, norm, x)
