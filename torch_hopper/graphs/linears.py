"""Linear layers with their adapters and their activations."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._torch_internals import without_autocast
from ..blocks import linear
from ..blocks.linear import Adapter, Linear
from ..blocks.mlp import Mlp, feed_forward
from ..functional.gemm import grouped_gemm, linear_act
from ..specs.gemm.parts import GATED
from . import views
from .nodes import Graph, Node

_GATE_OF = {function: name for name, function in GATED.items()}
_HIGHEST_RANK = 256
_MOST_NARROWING = 8
"""A lone layer whose input is so many times as wide as its output is a router or a gate."""


def as_linear(graph: Graph, node: Any, kinds: tuple[str, ...] = ("linear",)) -> Node | None:
    """If our kernels take it."""
    found = views.of_kind(graph, node, *kinds)
    return found if found is not None and found.dtype in graph.gemm_dtypes else None


def input_of(graph: Graph, layer: Node) -> Node:
    """Before it is rounded for the layer."""
    x = views.same(graph, layer.operands[1])
    return views.same(graph, x.operands[0]) if x.kind == "cast" and x.dtype is layer.dtype else x


def rounded_input(graph: Graph, layer: Node) -> Node:
    x = views.same(graph, layer.operands[1])
    return views.cast(graph, x, layer.dtype)


def share_input(graph: Graph, layers: list[Node]) -> bool:
    is_alike = all(layer.dtype is layers[0].dtype for layer in layers)
    is_shared = len({input_of(graph, layer) for layer in layers}) == 1
    return is_alike and is_shared and linear.fit_one_op([layer.operands[0] for layer in layers])


def either_order(node: Node) -> tuple[tuple, ...]:
    return node.operands, node.operands[::-1]


def scaled(graph: Graph, node: Any) -> tuple[Any, float]:
    """What it is a multiple of, and the factor."""
    found = views.of_kind(graph, node, "mul", "div")
    for x, factor in either_order(found)[: 1 + (found.kind == "mul")] if found else ():
        if type(factor) is not Node and factor != 0:
            inner, more = scaled(graph, x)
            return inner, more * (factor if found.kind == "mul" else 1 / factor)
    return node, 1.0


def fuse_adapter(graph: Graph, node: Node) -> None:
    """`base(x) + scale * up(down(dropout(x)))`. Wider adapters are rounded, as under autocast."""
    for first, second in either_order(node):
        base, (term, scale) = as_linear(graph, first), scaled(graph, second)
        up = views.of_kind(graph, term, "linear")
        down = up and views.of_kind(graph, up.operands[1], "linear")
        if not (base and down and up.shape == base.shape):
            continue
        layer, x, rate = base.operands[0], input_of(graph, down), 0.0
        if x.kind == "dropout" and graph.joins_dropout and x is not input_of(graph, base):
            x, rate = views.same(graph, x.operands[0]), x.operands[1]
        matrices = [part.operands[0] for part in (down, up)]
        is_plain = not (layer.adapter or any(m.bias or m.adapter for m in matrices))
        is_low = down.shape[-1] <= min(_HIGHEST_RANK, x.shape[-1] // 2)
        is_shared = x in (input_of(graph, base), views.same(graph, base.operands[1]))
        if is_plain and is_low and is_shared and views.needed_dtype(node) is base.dtype:
            adapter = Adapter(matrices[0].weight, matrices[1].weight, scale, rate)
            operands = layer._replace(adapter=adapter), rounded_input(graph, base)
            views.replace_narrowed(graph, node, graph.call("linear", base, linear.apply, *operands))
            return


def _activation(graph: Graph, node: Any) -> tuple[Node, str] | None:
    """Its input and its name."""
    found = views.of_kind(graph, node, "activation", "pow")
    if found is None or found.kind == "activation":
        return found and found.operands
    inner = _activation(graph, found.operands[0])
    return (inner[0], "relu2") if inner and (inner[1], found.operands[1]) == ("relu", 2) else None


def _swapped_halves(graph: Graph, layer: Linear) -> tuple[Linear, ...]:
    weights, biases = [_chunks(graph, part, 2, 0) for part in (layer.weight, layer.bias)]
    return tuple(layer._replace(weight=weights[at], bias=biases[at]) for at in (1, 0))


def _chunks(graph: Graph, x: Any, sizes: Any, dim: int) -> list[Any]:
    if x is None:
        return [None, None]
    function: Any = Tensor.chunk if type(sizes) is int else Tensor.split_with_sizes
    whole = graph.call("fused", (None, x.dtype), function, x, sizes, dim)
    parts = function(graph.blank(x.shape), sizes, dim)
    return [graph.item(whole, at, (part.shape, x.dtype)) for at, part in enumerate(parts)]


def _gate_and_up(graph: Graph, gate: Node, up: Node) -> tuple[tuple[Linear, ...], Node] | None:
    layers: list[Any] = [as_linear(graph, gate), as_linear(graph, up)]
    if all(layers) and share_input(graph, layers):
        return tuple(layer.operands[0] for layer in layers), layers[0]
    if both := as_linear(graph, views.side_by_side(graph, gate, up)):
        return (both.operands[0],), both
    both = as_linear(graph, views.side_by_side(graph, up, gate))
    if both is None or both.operands[0].adapter:
        return None
    return _swapped_halves(graph, both.operands[0]), both


def _hidden(graph: Graph, node: Node) -> tuple[tuple[Linear, ...], Node, str] | None:
    """The inner layers of an MLP, the node of one of them, and the activation."""
    if found := _activation(graph, node):
        layer = as_linear(graph, found[0])
        return None if layer is None else ((layer.operands[0],), layer, found[1])
    product = views.of_kind(graph, node, "mul")
    for active, up in either_order(product) if product else ():
        found = _activation(graph, active)
        is_gated = found and found[1] in _GATE_OF and type(up) is Node and up.shape == active.shape
        if found and is_gated and (layers := _gate_and_up(graph, found[0], up)):
            return *layers, _GATE_OF[found[1]]
    return None


def _mlp(graph: Graph, like: Node, hidden: Node, outer: Linear) -> Node | None:
    if (found := _hidden(graph, hidden)) is None or found[1].dtype is not like.dtype:
        return None
    inner, layer, activation = found
    operands = Mlp(inner, outer, activation), rounded_input(graph, layer)
    return graph.call("mlp", like, feed_forward, *operands)


def fuse_mlp(graph: Graph, node: Node) -> None:
    if as_linear(graph, node) is None:
        return
    layer, x = node.operands[0], input_of(graph, node)
    if new := _mlp(graph, node, x, layer) or _beside_mlp(graph, node, layer, x):
        graph.replace({node: new})


def _beside_mlp(graph: Graph, node: Node, layer: Linear, x: Node) -> Node | None:
    """One layer on attention's output and an activation, side by side, needs neither joined."""
    joined = views.joined_parts(x) if x.kind == "cat" and layer.adapter is None else None
    if joined is None or not _hidden(graph, joined[1]):
        return None
    first, second = _chunks(graph, layer.weight, [int(part.shape[-1]) for part in joined[:2]], 1)
    if (mlp := _mlp(graph, node, joined[1], layer._replace(weight=second))) is None:
        return None
    other = layer._replace(weight=first, bias=None), views.cast(graph, joined[0], node.dtype)
    return graph.call("fused", node, linear.apply, *other, mlp)


def replace_lone_layer(graph: Graph, node: Node) -> None:
    """One that no module of ours has made, and that no other rule has joined to anything."""
    layer, x = node.operands
    is_taken = graph.takes_lone_calls and node.call.function is F.linear and as_linear(graph, node)
    if is_taken and x.shape[-1] < _MOST_NARROWING * node.shape[-1]:
        new = graph.call("linear", node, linear.apply, layer, rounded_input(graph, node))
        graph.replace({node: new})


def replace_grouped(graph: Graph, node: Node) -> None:
    """Of experts, whose tokens are sorted."""
    if node.dtype in graph.gemm_dtypes:
        graph.replace({node: graph.call("fused", node, _grouped, *node.operands)})


def _grouped(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    with without_autocast():  # PyTorch's takes no notice of it
        return grouped_gemm(a, b, offs)


def fuse_activation(graph: Graph, node: Node) -> None:
    """Where no second layer follows."""
    if (found := _hidden(graph, node)) is None or len(found[0]) > 1:
        return
    (layer,), source, activation = found
    if layer.adapter is None and layer.fp8_recipe is None and node.dtype is source.dtype:
        operands = rounded_input(graph, source), layer.weight, layer.bias
        new = graph.call("fused", node, linear_act, *operands, activation=activation)
        graph.replace({node: new})
