"""Reads and edits Dynamo's graph, whose nodes are calls as the user wrote them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..._torch_internals import activation_memory_budget, is_plain_fake
from ...runtime.checks import HALVES
from ...runtime.hardware import is_hopper
from .effects import mark_as_pure

RESHAPES = "view", "reshape", "flatten", "contiguous", torch.reshape, torch.flatten


def is_call(node: Any, *targets: Callable | str) -> bool:
    """Of one of these functions, or of a method of one of these names, and without `out=`."""
    is_match = isinstance(node, Node) and node.op.startswith("call_") and node.target in targets
    return is_match and node.kwargs.get("out") is None


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """By name. Those that are left out and have no default are None."""
    given = dict(zip(names.split(), node.args, strict=False))
    return dict.fromkeys(names.split()) | defaults | given | dict(node.kwargs)


def example(node: Any) -> Tensor | None:
    """Its fake result, if our ops take that: no subclass, no other GPU, no size from the data."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) and is_ours(value) else None


def is_ours(value: Tensor) -> bool:
    if not is_plain_fake(value) or any(hint(size) is None for size in value.shape):
        return False
    return value.is_cpu or (value.is_cuda and is_hopper(value.device.index))


def half_result(node: Any) -> Tensor | None:
    """`example`, if that has 16 bits, and all the tensors that the call takes are ours."""
    value = example(node)
    return value if value is not None and value.dtype in HALVES and takes_ours(node) else None


def takes_ours(node: Node) -> bool:
    values = (source.meta.get("example_value") for source in node.all_input_nodes)
    return all(is_ours(x) if isinstance(x, Tensor) else x is not None for x in values)


def hint(size: Any) -> Any:
    """Its value in the call that is compiled. Unlike a comparison, this adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def constant(argument: Any) -> Any:
    """An option's value. Under `dynamic=True` a float is a node, which this guards."""
    value = argument.meta.get("example_value") if isinstance(argument, Node) else argument
    is_known = isinstance(value, torch.SymInt | torch.SymFloat) and hint(value) is not None
    return type(hint(value))(value) if is_known else argument


def is_size(node: Node) -> bool:
    """If only a result's sizes are needed, Inductor never computes it."""
    if isinstance(node.meta.get("example_value"), torch.Size):
        return True
    return is_call(node, "size", "dim", "numel")


def may_redraw(node: Node) -> bool:
    """Under a memory budget, the backward could draw another seed."""
    return activation_memory_budget() < 1 or "custom" in node.meta


def readers(node: Node) -> list[Node]:
    """The users that need its values."""
    return [user for user in node.users if not is_size(user)]


def only_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def insert(before: Node, value: Any, function: Any, /, *args: Any, **options: Any) -> Node:
    """A call of a function, or of the method of that name."""
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(function, str) else "call_function"
        node = before.graph.create_node(kind, function, args, options)
    node.meta = before.meta | {"example_value": value}
    mark_as_pure(node)
    return node


def replace(nodes: Sequence[Node], function: Callable, /, *args: Any, **options: Any) -> None:
    """The last of `nodes` by a call. The others served only that one."""
    last = max(nodes)
    last.replace_all_uses_with(insert(last, last.meta["example_value"], function, *args, **options))
    erase_unused(nodes)


def erase_unused(nodes: Sequence[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def drop_idle_dropout(node: Node) -> None:
    """It returns its input, and would only hide who reads that."""
    if is_call(node, F.dropout):
        call = arguments(node, "input p training inplace", p=0.5, training=True)
        if call["training"] is False or constant(call["p"]) == 0:
            node.replace_all_uses_with(call["input"])
            node.graph.erase_node(node)


def is_under_transform(graph: Graph) -> bool:
    """Of `torch.func`, or with tangents. Our ops refuse some of those."""
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    return any(name.endswith(("_increment_nesting", "_dual_level")) for name in names)
