"""RoPE, as its usual spellings have it. A pair (a, b) becomes (a cos - b sin, b cos + a sin).

The operands of a node of the kind "rope" are x as [batch, length, heads, D], its `Angles`, and
whether it regroups interleaved pairs into halves.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..blocks.heads import Angles, rotate
from ..runtime.checks import FLOATS
from ..specs.rope.kernels import MAX_HEAD_DIM
from . import views
from .linears import either_order
from .nodes import Graph, Node


def _rotate(x: Tensor, angles: Angles, regroups: bool) -> Tensor:
    out, start = rotate(x, angles), angles.start
    if not regroups:
        return out
    end = start + 2 * angles.cos.shape[-1]
    parts = out[..., :start], out[..., start:end:2], out[..., start + 1 : end : 2], out[..., end:]
    return torch.cat(parts, -1)


def are_equal(graph: Graph, first: Node, second: Node) -> bool:
    """For tables, of which q and k may each have made their own view, cast or part."""
    (a, *of_first), (b, *of_second) = views.locate(graph, first), views.locate(graph, second)
    if of_first != of_second or a is b:
        return of_first == of_second
    is_alike = a.kind == b.kind and a.kind in ("cast", "neg", "part") and a.dtype is b.dtype
    is_alike = is_alike and a.call.function is b.call.function
    return is_alike and are_equal(graph, a.operands[0], b.operands[0])


def have_equal_angles(graph: Graph, first: Angles, second: Angles) -> bool:
    tables: Any = zip(first[:2], second[:2], strict=True)
    return first[2:] == second[2:] and all(are_equal(graph, *pair) for pair in tables)


def _signed(graph: Graph, node: Any) -> tuple[int, Any]:
    negated = views.of_kind(graph, node, "neg")
    return (-1, negated.operands[0]) if negated else (1, node)


def _terms(graph: Graph, node: Node) -> Iterator[tuple[tuple[int, Node, Node], ...]]:
    """All orders of a sum of two products, each as a sign and two factors."""
    total = views.of_kind(graph, node, "add", "sub")
    terms = []
    for at, term in enumerate(total.operands if total else ()):
        outer, term = _signed(graph, term)
        term = views.of_kind(graph, term, "mul")
        if term is None or not all(type(factor) is Node for factor in term.operands):
            return
        (left, a), (right, b) = [_signed(graph, factor) for factor in term.operands]
        sign = outer * left * right * (-1 if at and total.kind == "sub" else 1)
        terms.append([(sign, a, b), (sign, b, a)])
    for first, second in product(*terms) if terms else ():
        yield first, second
        yield second, first


def _pairs(graph: Graph, a: Node, b: Node) -> tuple[Node, bool] | None:
    """What they are the halves of, or the alternate elements, and whether it is the latter."""
    first, second = views.locate(graph, a), views.locate(graph, b)
    if first.strides[-1:] == (2,) and first._replace(offset=first.offset + 1) == second:
        whole = views.widened(graph, a, 2 * a.shape[-1])
        return None if whole is None else (whole, True)
    whole = views.side_by_side(graph, a, b) if a.shape == b.shape and a.shape else None
    return None if whole is None else (whole, False)


def _replace(graph: Graph, node: Node, x: Node, angles: Angles, regroups: bool = False) -> bool:
    """The tables broadcast against x, which has its tokens or its heads first."""
    tables: list[Any] = [views.same(graph, table) for table in angles[:2]]
    # They have broadcast, so sizes that are equal now are so in every call of a compiled graph.
    sizes, shape, other = [tuple(map(graph.hint, tensor.shape)) for tensor in (x, *tables)]
    rank, width = len(sizes), sizes[-1] // (2 - angles.is_full)
    is_usual = shape == other and all(t.dtype in FLOATS and not t.requires_grad for t in tables)
    if not (is_usual and rank in (3, 4) and 1 < len(shape) <= rank and shape[-1] == width):
        return False
    sizes, shape = (1, *sizes)[-4:], (1, 1, *shape)[-4:]
    dims = [dim for dim in (2, 1) if shape[dim] == 1 and shape[3 - dim] == sizes[3 - dim]]
    if not dims or shape[0] not in (1, sizes[0]) or sizes[3] > MAX_HEAD_DIM:
        return False
    for at, table in enumerate(tables):
        table = views.view(graph, Tensor.__getitem__, table, (None,) * (4 - len(table.shape)))
        tables[at] = views.view(graph, Tensor.select, table, dims[0], 0)
    dtype = views.needed_dtype(node)
    x = views.cast(graph, x, torch.promote_types(x.dtype, dtype))
    x = x if rank == 4 else views.view(graph, Tensor.unsqueeze, x, 0)
    x = x if dims[0] == 2 else views.transposed(graph, x)
    new = graph.call("rope", x, _rotate, x, angles._replace(cos=tables[0], sin=tables[1]), regroups)
    new = new if dims[0] == 2 else views.transposed(graph, new)
    new = new if rank == 4 else views.view(graph, Tensor.squeeze, new, 0)
    if len(node.shape) > rank:
        new = views.view(graph, Tensor.unflatten, new, -1, tuple(map(int, node.shape[-2:])))
    new = views.laid_out_like(graph, node, views.cast(graph, new, dtype))
    return views.replace_narrowed(graph, node, new)


def fuse_rotated_half(graph: Graph, node: Node) -> None:
    """`x * cos + join(-b, a) * sin`, with an entry of the tables for each element."""
    for (plus, x, cos), (sign, turned, sin) in _terms(graph, node):
        if (plus, sign) != (1, 1) or not x.shape == turned.shape == node.shape:
            continue
        place = views.locate(graph, turned)
        joined = views.joined_parts(place.base) if place.is_whole() else None
        if joined is None:
            continue
        minus, b = _signed(graph, joined[0])
        pairs = _pairs(graph, joined[1], b) if minus < 0 else None
        if pairs and pairs[1] == joined[2] and are_equal(graph, pairs[0], x):
            _replace(graph, node, pairs[0], Angles(cos, sin, pairs[1], is_full=True))
            return


def fuse_rotated_pairs(graph: Graph, node: Node) -> None:
    """`join(a * cos - b * sin, b * cos + a * sin)`, or the same by the opposite angle."""
    if (joined := views.joined_parts(node)) is None or joined[0].shape != joined[1].shape:
        return
    for (plus, a, cos), (sign, b, sin) in _terms(graph, joined[0]):
        pairs = _pairs(graph, a, b) if plus == 1 and a.shape == joined[0].shape else None
        if pairs is None or (joined[2] and not pairs[1]):
            continue
        for first, second in _terms(graph, joined[1]):
            twins = zip((*first[1:], *second[1:]), (b, cos, a, sin), strict=True)
            if (first[0], second[0]) == (1, -sign) and all(are_equal(graph, *x) for x in twins):
                sin = sin if sign < 0 else graph.call("neg", sin, torch.neg, sin)
                angles = Angles(cos, sin, pairs[1])
                if node.kind != "put" or node.shape == pairs[0].shape:
                    _replace(graph, node, pairs[0], angles, regroups=pairs[1] and not joined[2])
                return


def fuse_complex_product(graph: Graph, node: Node) -> None:
    for number, table in either_order(node.operands[0]):
        number = views.of_kind(graph, number, "complex")
        if number is None or type(table) is not Node or table.dtype is not torch.complex64:
            continue
        pairs = number.operands[0]
        a, b = [views.view(graph, Tensor.select, pairs, -1, at) for at in (0, 1)]
        if (found := _pairs(graph, a, b)) and found[1] and pairs.shape == node.shape:
            like = table.shape, torch.float32
            cos, sin = [graph.call("part", like, part, table) for part in (torch.real, torch.imag)]
            _replace(graph, node, found[0], Angles(cos, sin, True))
            return


def whole_of(graph: Graph, node: Node, is_heads_first: bool = False) -> tuple[Node, bool] | None:
    """Its base, if that has the same four dimensions, and whether the base has its heads first."""
    place = views.locate(graph, node)
    if len(place.shape) == len(place.base.shape) == 4:
        whole = views.dense(place.base, place.base.shape)
        if whole in (place, place.transposed()):
            return place.base, is_heads_first != (whole != place)
    return None


def fuse_partial(graph: Graph, node: Node) -> None:
    """The rotated part of each head is joined to the rest again."""
    joined: Any = views.joined_parts(node) if len(node.shape) == 4 else None
    for at in (0, 1) if joined and not joined[2] else ():
        found, rest = whole_of(graph, joined[at]), joined[1 - at]
        if found is None or found[0].kind != "rope" or rest.shape[:-1] != node.shape[:-1]:
            continue
        (x, angles, regroups), is_heads_first = found[0].operands, found[1]
        x = views.transposed(graph, x) if is_heads_first else x
        whole = views.side_by_side(graph, *((rest, x) if at else (x, rest)))
        is_taken = node.shape[-1] <= MAX_HEAD_DIM
        if whole is None or not is_taken or whole.dtype is not node.dtype:
            continue
        angles = angles._replace(start=angles.start + at * int(rest.shape[-1]))
        whole = views.transposed(graph, whole) if is_heads_first else whole
        new = graph.call("rope", whole, _rotate, whole, angles, regroups)
        new = views.transposed(graph, new) if is_heads_first else new
        graph.replace({node: views.laid_out_like(graph, node, new)})
        return
