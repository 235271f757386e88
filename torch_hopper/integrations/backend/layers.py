"""Linear layers with an activation or a residual. One that has neither stays with cuBLAS."""

import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...functional.gemm import linear, linear_act, mlp
from ...runtime.checks import FLOATS
from ...specs.gemm.parts import GATED
from .effects import can_merge
from .graph import (
    arguments,
    example,
    half_result,
    hint,
    insert,
    is_call,
    only_reader,
    readers,
    replace,
)

_GATE_OF = {function: name for name, function in GATED.items()}


class Linear(NamedTuple):
    node: Node
    input: Any
    weight: Any
    bias: Any
    result: Tensor


def as_linear(node: Any) -> Linear | None:
    """If it multiplies in 16 bits, by its operands' dtype or by autocast."""
    if not is_call(node, F.linear) or (result := half_result(node)) is None:
        return None
    source, weight, bias = arguments(node, "input weight bias").values()
    weights, biases = example(weight), example(bias)
    is_plain = weights is not None and weights.dim() == 2
    if not is_plain or (biases is not None and biases.shape != result.shape[-1:]):
        return None
    return Linear(node, source, weight, bias, result)


def addends(node: Any) -> list[tuple[Any, Any]]:
    """Both orders of a plain sum of one shape, in which the second has the dtype of the sum."""
    if not is_call(node, operator.add, torch.add, "add") or node.kwargs or len(node.args) != 2:
        return []
    total, left, right = map(example, (node, *node.args))
    if total is None or left is None or right is None or left.shape != right.shape:
        return []
    # Our outputs are contiguous, and a later `view` may rely on any other layout.
    if total.dtype not in FLOATS or not total.is_contiguous():
        return []
    orders = (node.args, right), (node.args[::-1], left)
    return [pair for pair, second in orders if second.dtype == total.dtype]


def fuse_residual(node: Node) -> None:
    for branch, residual in addends(node):
        layer = as_linear(branch)
        if layer and branch is not residual and only_reader(branch) and can_merge([branch, node]):
            operands = layer.input, layer.weight, layer.bias, residual
            replace([branch, node], linear, *operands, out_dtype=node.meta["example_value"].dtype)
            return


class _Hidden(NamedTuple):
    """The activation of one layer, or of a gate and an up projection."""

    layers: list[Linear]
    activation: str
    nodes: list[Node]


def fuse_activation(node: Node) -> None:
    hidden = _gated(node) or _ungated(node)
    if not hidden or not can_merge(hidden.nodes):
        return
    last, first = max(hidden.nodes), hidden.layers[0]
    following = as_linear(only_reader(last))
    if following and _follows(following, hidden):
        weight, bias = _joined(hidden.layers, following.node)
        operands = first.input, weight, following.weight, bias, following.bias
        replace([*hidden.nodes, following.node], mlp, *operands, activation=hidden.activation)
    elif last.meta["example_value"].dtype == first.result.dtype:
        operands = first.input, *_joined(hidden.layers, last)
        replace(hidden.nodes, linear_act, *operands, activation=hidden.activation)


def _follows(layer: Linear, hidden: _Hidden) -> bool:
    is_input = max(hidden.nodes) not in (layer.weight, layer.bias)
    is_alike = layer.result.dtype == hidden.layers[0].result.dtype
    return is_input and is_alike and can_merge([*hidden.nodes, layer.node])


def _joined(layers: list[Linear], before: Node) -> list[Any]:
    """The weight and the bias of all of them."""

    def join(*parts: Any) -> Any:
        if len(parts) == 1 or parts[0] is None:
            return parts[0]
        value = torch.cat([part.meta["example_value"] for part in parts])
        return insert(before, value, torch.cat, parts)

    return list(map(join, *((layer.weight, layer.bias) for layer in layers)))


def _activation(node: Any) -> tuple[str, Any] | None:
    """Its name and its input, of which it is the only reader."""
    if is_call(node, F.gelu):
        name = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    elif is_call(node, F.relu, torch.relu, "relu", F.silu):
        name = "silu" if node.target is F.silu else "relu"
    else:
        return None
    source = arguments(node, "input")["input"]
    return (name, source) if only_reader(source) else None


def _is_square(node: Any) -> bool:
    is_power = is_call(node, operator.pow, torch.pow, "pow") and node.args[1:] == (2,)
    return is_power or is_call(node, torch.square, "square")


def _ungated(node: Node) -> _Hidden | None:
    found = _activation(node)
    if not found or not (layer := as_linear(found[1])):
        return None
    reader = only_reader(node)
    if reader and _gated(reader):
        return None
    if reader and found[0] == "relu" and _is_square(reader):
        return _Hidden([layer], "relu2", [layer.node, node, reader])
    return _Hidden([layer], found[0], [layer.node, node])


def _gated(node: Node) -> _Hidden | None:
    if not is_call(node, operator.mul, torch.mul, "mul") or len(node.args) != 2:
        return None
    factors: Any = node.args
    for active, up in (factors, factors[::-1]):
        found = _activation(active)
        if not found or found[0] not in _GATE_OF or not isinstance(up, Node):
            continue
        layers, nodes = _halves(found[1], up) or _twins(found[1], up) or ([], [])
        if layers and only_reader(active) and only_reader(up):
            return _Hidden(layers, _GATE_OF[found[0]], [*nodes, found[1], up, active, node])
    return None


def _halves(gate: Any, up: Any) -> tuple[list[Linear], list[Node]] | None:
    """`gate, up = linear(x).chunk(2, -1)`."""
    if not (is_call(gate, operator.getitem) and is_call(up, operator.getitem)):
        return None
    chunk = gate.args[0]
    if (gate.args, up.args) != ((chunk, 0), (chunk, 1)) or not is_call(chunk, "chunk", torch.chunk):
        return None
    source, chunks, dim = arguments(chunk, "input chunks dim", dim=0).values()
    if not (layer := as_linear(source)) or not only_reader(source) or len(readers(chunk)) != 2:
        return None
    is_even = chunks == 2 and layer.result.shape[-1] % 2 == 0
    return ([layer], [source, chunk]) if is_even and dim in (-1, layer.result.dim() - 1) else None


def _twins(gate: Node, up: Node) -> tuple[list[Linear], list[Node]] | None:
    """Two layers of one input. Joining their weights pays from as many tokens as it is wide."""
    first, second = as_linear(gate), as_linear(up)
    if not first or not second or first.input is not second.input:
        return None
    *tokens, width = map(hint, first.input.meta["example_value"].shape)
    has_same_parts = (first.bias is None) == (second.bias is None)
    is_alike = (first.result.shape, first.result.dtype) == (
        second.result.shape,
        second.result.dtype,
    )
    return (
        ([first, second], [])
        if has_same_parts and is_alike and math.prod(tokens) >= width
        else None
    )
