"""A graph of calls without side effects. A node whose result nobody reads is dropped."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

FREE = "view", "cast"
"""The kinds that only move or convert elements."""
ALIASES = "view", "complex", "real"
"""Those whose result may share the memory of their first operand."""


class Call(NamedTuple):
    function: Any
    args: tuple
    keywords: dict[str, Any]


if TYPE_CHECKING:  # a node takes a tensor's place in the named tuples of `blocks`
    _StandIn = Any
else:
    _StandIn = object


class Node(_StandIn):
    """A call and its result: a tensor, or a tuple of them if it has no shape.

    Args:
        kind: what rules know it by. One of the kind "input" has a `value`, and no call.
        operands: its arguments in the form that is usual for its kind.
        sources: the nodes among the call's arguments.
    """

    is_kept = False
    """Whether something outside the graph holds its result."""
    is_written = False
    """Whether its result is known to be overwritten after the graph has run."""
    is_contiguous = True
    """Whether PyTorch's result would be."""
    is_channels_last = False
    """Likewise. It is known of inputs, and of the calls in images.py."""
    successor: "Node | None" = None
    """What its tensor holds after a call in place."""
    base: Any = None
    layout: Any = None
    """Both are for views.py."""
    value: Any = None
    origin: Any = None
    """Stands for it in the program that the graph was made of."""

    def __init__(
        self, kind: str, operands: tuple, call: Any, sources: list["Node"], shape: Any, dtype: Any
    ) -> None:
        self.kind, self.operands, self.call, self.sources = kind, operands, call, sources
        self.shape, self.dtype, self.requires_grad = shape, dtype, False
        self.users: list[Node] = []
        for source in sources:
            source.users += (self,)
            self.requires_grad |= source.requires_grad

    @property
    def is_needed(self) -> bool:
        return self.is_kept or bool(self.users)

    def latest(self) -> "Node":
        return self if self.successor is None else self.successor.latest()

    def release(self) -> None:
        """Drops it if it is not needed, and so all that only it has read."""
        pending = [self]
        while pending:
            if not (node := pending.pop()).is_needed:
                sources, node.sources = node.sources, []
                for source in sources:
                    source.users.remove(node)
                pending += sources


def map_nodes(function: Callable[[Node], Any], value: Any) -> Any:
    kind = type(value)
    if kind is Node:
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_nodes(function, item) for item in value]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return {name: map_nodes(function, item) for name, item in value.items()}
    if kind is slice:
        return slice(*map_nodes(function, (value.start, value.stop, value.step)))
    return value


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    map_nodes(found.append, value)
    return found


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """They are among them."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.sources
    return found


class Graph:
    """A subclass knows the program that it was made of."""

    device: torch.device
    gemm_dtypes: Sequence[torch.dtype]
    """Those in which our kernels multiply."""
    takes_lone_calls = True
    """Whether a norm or a layer that nothing joins becomes ours."""
    joins_dropout = False
    """Our ops draw other masks than PyTorch's. A rule may fail in only one of a checkpoint's two
    runs, unless they share a compiled graph."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.is_changed, self._swept = False, 0

    def blank(self, shape: Any) -> torch.Tensor:
        """A contiguous tensor without memory."""
        raise NotImplementedError

    def hint(self, size: Any) -> int:
        """For a choice that is right either way."""
        return size

    def result_dtype(self, call: Call) -> torch.dtype:
        """Of a function that autocast may run in fp32."""
        raise NotImplementedError

    def product_dtype(self, *factors: Node) -> torch.dtype | None:
        """Of a matrix product. None if PyTorch would refuse it."""
        raise NotImplementedError

    def is_held(self, node: Node) -> bool:
        """Whether the program may yet read it."""
        raise NotImplementedError

    def add(
        self, kind: str, operands: tuple, call: Call, shape: Any, dtype: Any, sources: Any = None
    ) -> Node:
        sources = nodes_in(call[1:]) if sources is None else sources
        node = Node(kind, operands, call, sources, shape, dtype)
        self.nodes += (node,)
        return node

    def call(self, kind: str, like: Any, function: Callable, /, *args: Any, **options: Any) -> Node:
        """Its operands are its arguments. `like` is a node, or a shape and a dtype."""
        shape, dtype = like if type(like) is tuple else (like.shape, like.dtype)
        return self.add(kind, args, Call(function, args, options), shape, dtype)

    def item(self, whole: Node, index: int, like: Any) -> Node:
        return self.call("item", like, operator.getitem, whole, index)

    def sweep(self) -> None:
        """Drops the nodes that were added since the last sweep, and are not needed."""
        for node in reversed(self.nodes[self._swept :]):
            node.release()
        self._swept = len(self.nodes)

    def replace(self, pairs: dict[Node, Node]) -> bool:
        """Makes each old node compute what its new one does, unless that would do harm.

        All that the new nodes skip must be dropped. It would be computed twice otherwise, and a
        tensor that the user holds would no longer lie on the way of the gradients.
        """
        fresh = set(self.nodes[self._swept :])
        for new in pairs.values():
            new.is_kept = True
        self.sweep()
        read = {source for node in fresh for source in node.sources} - fresh
        is_safe = not any(source.is_written for source in read)
        is_safe = is_safe or not any(old.requires_grad for old in pairs)
        is_acyclic = len(pairs) == 1 or ancestors(_shared(pairs.values(), fresh)).isdisjoint(pairs)
        may_replace = is_safe and is_acyclic and _drops_all_skipped(pairs, read)
        for old, new in pairs.items():
            new.is_kept = False
            if may_replace:
                _become(old, new)
            new.release()
        self.is_changed |= may_replace
        return may_replace

    def in_order(self) -> Iterator[Node]:
        """The needed calls, each after its sources, and otherwise as they were made."""
        done: set[Node] = set()
        for first in self.nodes:
            pending = [first] if first.is_needed else []
            while pending:
                node = pending[-1]
                if waiting := [x for x in node.sources if x.call is not None and x not in done]:
                    pending += waiting[::-1]
                elif pending.pop() not in done:
                    done.add(node)
                    yield node


def _shared(nodes: Iterable[Node], fresh: set[Node]) -> list[Node]:
    """The new calls with several results, from which these come."""
    found, pending = [], list(nodes)
    while pending:
        node = pending.pop()
        found += [node] if node.kind == "tuple" else []
        pending += [source for source in node.sources if source in fresh]
    return found


def _drops_all_skipped(pairs: dict[Node, Node], read: set[Node]) -> bool:
    lost: Counter[Node] = Counter()
    pending, dropped = [source for old in pairs for source in old.sources], set(pairs)
    while pending:
        node = pending.pop()
        lost[node] += 1
        if lost[node] == len(node.users) and not node.is_kept and node not in dropped:
            dropped.add(node)
            pending += node.sources
    still_read, pending = set(pairs), list(read)
    while pending:
        still_read.add(node := pending.pop())
        pending += node.sources if node.kind in (*FREE, "tuple") else []

    def is_harmless(node: Node) -> bool:
        if node in still_read or node.call is None:
            return True
        is_free = node.kind in FREE and not (node.is_kept and node.requires_grad)
        return is_free and all(map(is_harmless, node.sources))

    return all(map(is_harmless, lost.keys() - dropped))


def _become(old: Node, new: Node) -> None:
    former = old.sources
    old.kind, old.operands, old.call = new.kind, new.operands, new.call
    old.sources, old.dtype, old.base = list(new.sources), new.dtype, None
    for source in old.sources:
        source.users.append(old)
    for source in former:
        source.users.remove(old)
        source.release()
    _forget_layouts(old)


def _forget_layouts(node: Node) -> None:
    for user in node.users:
        if user.kind in FREE and user.operands[0] is node:
            user.base, user.dtype = None, node.dtype if user.kind == "view" else user.dtype
            _forget_layouts(user)
