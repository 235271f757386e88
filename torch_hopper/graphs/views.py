"""Which elements of which result a node shows. Slices, chunks and reshapes all come to the same.

A *base* is a node that computes, and it is taken to be contiguous. So `contiguous` counts as a
view, and so do casts that lose nothing.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.checks import HALVES
from .nodes import FREE, Call, Graph, Node, map_nodes

COPIES = {Tensor.contiguous, Tensor.to, "contiguous"}
RESHAPES: dict[Any, Any] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
RESHAPES |= {"view": "reshape", "view_as": "reshape_as"}
"""They do the same, for any layout."""
_KEEP_LAYOUT: tuple[str, ...] = (
    *FREE,
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "pow",
    "activation",
    "pointwise",
)
_KEEP_LAYOUT += "conv", "group_norm", "padded", "scaled"


class Place(NamedTuple):
    base: Node
    shape: tuple
    strides: tuple
    """0 for a size of 1."""
    offset: Any

    def transposed(self) -> "Place":
        """In dimensions 1 and 2, which are the tokens and the heads."""
        (a, b, c, d), (e, f, g, h) = self.shape, self.strides
        return Place(self.base, (a, c, b, d), (e, g, f, h), self.offset)

    def is_whole(self) -> bool:
        """Whether it is a reshape of its base."""
        is_dense = self == dense(self.base, self.shape)
        return is_dense and math.prod(self.shape) == math.prod(self.base.shape)


class _Symbol(torch.SymInt):
    """A size in a compiled graph. It equals another only if it does so in every call."""

    def __eq__(self, other: Any) -> Any:
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(torch.SymInt(self.node) == _plain(other))

    def __ne__(self, other: Any) -> Any:
        return not self == other

    __hash__ = torch.SymInt.__hash__


def _plain(size: Any) -> Any:
    return torch.SymInt(size.node) if type(size) is _Symbol else size


def unguarded(sizes: Any) -> tuple:
    return tuple([_Symbol(size.node) if type(size) is torch.SymInt else size for size in sizes])


def place(base: Node, shape: Any, strides: Any, offset: Any) -> Place:
    steps = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    if type(sum(steps, sum(shape, offset))) is int:
        return Place(base, tuple(shape), tuple(steps), offset)
    return Place(base, unguarded(shape), unguarded(steps), *unguarded([offset]))


def dense(base: Node, shape: Any) -> Place:
    return place(base, shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))], 0)


def replayed(graph: Graph, call: Call) -> Any:
    """A view's call, on tensors without memory."""
    function, args, keywords = call
    if function in COPIES:
        return layout_of(graph, args[0])
    function = RESHAPES.get(function, function)
    args, keywords = map_nodes(lambda node: layout_of(graph, node), (args, keywords))
    return (getattr(Tensor, function) if type(function) is str else function)(*args, **keywords)


def layout_of(graph: Graph, node: Node) -> Any:
    if node.base is None:
        if node.kind == "view":
            set_layout(graph, node, replayed(graph, node.call))
        elif node.kind == "cast" and _is_exact(graph, node):
            node.base, node.layout = node.operands[0].base, node.operands[0].layout
        elif node.shape is not None:
            node.base, node.layout = node, graph.blank(node.shape)
    return node.layout


def _is_exact(graph: Graph, cast: Node) -> bool:
    layout_of(graph, source := cast.operands[0])
    return cast.dtype in (torch.float32, source.base.dtype)


def set_layout(graph: Graph, node: Node, layout: Any) -> None:
    source = node.operands[0]
    before = layout_of(graph, source)
    is_alias = type(before) is tuple or type(layout) is tuple or layout is before
    if is_alias or layout.untyped_storage() is before.untyped_storage():
        node.base, node.layout = source.base, layout
    else:
        node.base, node.layout = node, graph.blank(layout.shape)


def locate(graph: Graph, node: Node) -> Place:
    layout = layout_of(graph, node)
    return place(node.base, layout.shape, layout.stride(), layout.storage_offset())


def same(graph: Graph, node: Any) -> Any:
    """The earliest node that has the very same values. It may have a narrower dtype."""
    if type(node) is not Node or node.kind not in FREE:
        return node
    found, wanted = node, locate(graph, node)
    for earlier in _earlier_views(graph, node):
        if earlier.shape == node.shape and locate(graph, earlier) == wanted:
            found = earlier
    return found


def _earlier_views(graph: Graph, node: Node) -> Iterator[Node]:
    """From its source back to its base."""
    layout_of(graph, node)
    while node.base is not node:
        layout_of(graph, node := node.operands[0])
        if node.shape is not None:
            yield node


def of_kind(graph: Graph, node: Any, *kinds: str) -> Any:
    """`same`, if that is of one of these kinds."""
    found = same(graph, node)
    return found if type(found) is Node and found.kind in kinds else None


def view(graph: Graph, function: Any, x: Node, *args: Any) -> Node:
    call = Call(function, (x, *args), {})
    layout = replayed(graph, call)
    node = graph.add("view", (x,), call, layout.shape, x.dtype, [x])
    set_layout(graph, node, layout)
    return node


def transposed(graph: Graph, x: Node) -> Node:
    return view(graph, Tensor.transpose, x, 1, 2)


def cast(graph: Graph, x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else graph.call("cast", (x.shape, dtype), Tensor.to, x, dtype)


def columns(graph: Graph, x: Node, start: Any, width: Any) -> Node:
    is_all = width == x.shape[-1]
    return x if is_all else view(graph, Tensor.narrow, x, -1, int(start), int(width))


def widened(graph: Graph, part: Node, width: Any) -> Node | None:
    """`width` consecutive elements from the first of each of its rows, if it was cut from those."""
    wanted, found = locate(graph, part), None
    for earlier in _earlier_views(graph, part):
        _, shape, strides, offset = locate(graph, earlier)
        has_same_rows = (shape[:-1], strides) == (wanted.shape[:-1], (*wanted.strides[:-1], 1))
        if has_same_rows and 0 <= wanted.offset - offset <= shape[-1] - width:
            found = earlier, wanted.offset - offset
    return found and columns(graph, *found, width)


def side_by_side(graph: Graph, first: Node, second: Node) -> Node | None:
    """What they were cut from, if the rows of the second go on where those of the first end."""
    left, right = locate(graph, first), locate(graph, second)
    is_next = left._replace(shape=right.shape, offset=left.offset + left.shape[-1]) == right
    if not (is_next and left.shape[:-1] == right.shape[:-1] and left.strides[-1] == 1):
        return None
    return widened(graph, first, left.shape[-1] + right.shape[-1])


def joined_parts(node: Node) -> tuple[Node, Node, bool] | None:
    """The two that it joins along its last dimension, and whether their elements take turns.

    A stack joins them once its last two dimensions are merged. The parts of a "put" broadcast.
    """
    if node.kind in ("cat", "stack") and len(node.operands[0]) == 2:
        parts, dim = node.operands
        is_taken = dim == -1 or (dim == -2 and node.kind == "stack")
        return (parts[0], parts[1], node.kind == "stack" and dim == -1) if is_taken else None
    if node.kind != "put" or (inner := node.operands[0]).kind != "put":
        return None
    (start, *first), (_, *second) = inner.operands, node.operands
    (left, a), (right, b) = sorted([first, second], key=lambda pair: pair[0].start)
    width = int(node.shape[-1])
    for is_interleaved, regions in (
        (True, (range(0, width, 2), range(1, width, 2))),
        (False, (range(len(left)), range(len(left), width))),
    ):
        if start.kind == "empty" and (left, right) == regions:
            return a, b, is_interleaved
    return None


def readers(node: Node) -> Iterator[tuple[Node | None, Node]]:
    """Each call that reads it, with the view through which it does. None is the user."""
    if node.is_kept:
        yield None, node
    for user in node.users:
        if user.kind == "view" and user.operands[0] is node:
            yield from readers(user)
        else:
            yield user, node


def escapes(node: Node) -> bool:
    """Whether code that we do not see gets its memory, or its layout."""
    return node.is_kept or any(
        user.kind == "other" or (user.kind in _KEEP_LAYOUT and escapes(user)) for user in node.users
    )


def needed_dtype(node: Node) -> torch.dtype:
    """A 16-bit one, if all that read it round to that first."""
    dtypes = set()
    for reader, shown in readers(node) if node.dtype is torch.float32 else ():
        if reader is None or reader.kind not in ("cast", "linear", "mlp", "attention"):
            return node.dtype
        is_rounded = reader.kind != "attention" or shown in reader.operands[:3]
        dtypes.add(reader.dtype if is_rounded else None)
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= {*HALVES} else node.dtype  # type: ignore[return-value]


def replace_narrowed(graph: Graph, old: Node, new: Node) -> bool:
    """`new` may have the `needed_dtype` of `old`. Its casts stay copies wherever that may show."""
    found = [reader for reader, _ in readers(old)] if new.dtype != old.dtype else []
    if not graph.replace({old: new}):
        return False
    for reader in found:
        if reader is None or reader.kind != "cast":
            continue
        if len(found) > 1 and escapes(reader):
            reader.call = reader.call._replace(keywords={"copy": True})
        else:
            reader.kind = "view"
    return True


def laid_out_like(graph: Graph, old: Node, new: Node) -> Node:
    """A `view` that we do not see may rely on a contiguous result."""
    return view(graph, Tensor.contiguous, new) if old.is_contiguous and escapes(old) else new


def is_shown(node: Node) -> bool:
    """Whether code that we do not see gets its memory."""
    return node.is_written or any(reader is None for reader, _ in readers(node))
