"""What a node of Dynamo's graph does besides giving its result.

That graph is not functional. A name does not tell whether a call writes: `F.embedding` may, and so
may any function that Dynamo leaves whole. So the call runs again on fake tensors, and the schemas
of the ops that it reaches decide.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Node, map_arg

from ..._torch_internals import LightDispatchMode, rerunning_on_fakes, tree_leaves, written_by

_WRITES: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()


def can_merge(nodes: Sequence[Node]) -> bool:
    """Whether one call may stand for them all, at the place of any of them."""
    node, last = min(nodes), max(nodes)
    while node is not last:
        if node not in nodes and has_effect(node):
            return False
        node = node.next
    # Our backward may read an operand of which PyTorch's keeps a copy, or nothing.
    operands = {source for node in nodes for source in node.all_input_nodes} - {*nodes}
    has_backward = any(tensor.requires_grad for tensor in _tensors(last))
    return not (has_backward and any(is_written_after(x, last) for x in operands))


def has_effect(node: Node) -> bool:
    return _switches_mode(node) or _writes(node)


def is_written_after(node: Node, place: Node) -> bool:
    """Whether a later call may write its result, also through a view or another alias."""
    users = {user for alias in _aliases(node) for user in alias.users}
    return any(_writes(user) for user in users if user > place)


def mark_as_pure(node: Node) -> None:
    _WRITES[node] = False


def _tensors(node: Node) -> Iterator[Tensor]:
    return filter(torch.is_tensor, tree_leaves(node.meta.get("example_value")))


def _storages(values: Any) -> set[UntypedStorage]:
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


def _aliases(node: Node) -> set[Node]:
    storages, found, pending = _storages([*_tensors(node)]), set(), [node]
    while pending:
        node = pending.pop()
        if node not in found and storages & _storages([*_tensors(node)]):
            found.add(node)
            pending += [*node.users, *node.all_input_nodes]
    return found


def _switches_mode(node: Node) -> bool:
    """Such as autocast, gradients or the stream. A call without a result has some effect."""
    return node.op.startswith("call_") and node.meta.get("example_value") is None


def _writes(node: Node) -> bool:
    """Whether it may change a tensor that it takes."""
    if node not in _WRITES:
        _WRITES[node] = node.op.startswith("call_") and (_is_named_so(node) or _writes_fakes(node))
    return _WRITES[node]


def _is_named_so(node: Node) -> bool:
    """`requires_grad_` reaches no op, and a collective's schema does not admit its write."""
    name = getattr(node.target, "__name__", str(node.target)).split(".")[0]
    return name.endswith("_") and not name.endswith("__")


class _WriteError(Exception):
    pass


class _Watch(LightDispatchMode):
    """Stops a call before it writes one of the storages, whose fakes the graph still needs."""

    def __init__(self, storages: set[UntypedStorage]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _storages(written_by(op, args, kwargs or {})) & self._storages:
            raise _WriteError
        return op(*args, **kwargs or {})


def _writes_fakes(node: Node) -> bool:
    """A call that cannot run alone counts as a write, such as one of a subgraph."""
    if any("example_value" not in source.meta for source in node.all_input_nodes):
        return True
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["example_value"])
    if not (tensors := [*filter(torch.is_tensor, tree_leaves((args, kwargs)))]):
        return False
    function: Any = node.target
    try:
        watch = _Watch(_storages(tensors))
        with _autocast_for(tensors), torch.no_grad(), rerunning_on_fakes(tensors[0]), watch:
            if node.op == "call_method":
                function, args = getattr(args[0], function), args[1:]
            function(*args, **kwargs)
    except Exception:
        return True
    return False


def _autocast_for(tensors: list[Tensor]) -> AbstractContextManager:
    """Mixed dtypes may rely on a region of autocast that begins inside the graph."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    half = torch.float16 if torch.float16 in dtypes else torch.bfloat16
    return torch.autocast(tensors[0].device.type, half) if len(dtypes) > 1 else nullcontext()
