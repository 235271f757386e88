"""All that lies between attention's projections and its call: norms, RoPE, joined streams."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks import linear
from ..blocks.heads import Angles, Stream, attend_joined, latent_heads, split_heads
from ..blocks.norm import Norm
from ..functional.described_attention import AttentionCall
from . import views
from .attention import with_operands
from .linears import as_linear, rounded_input, share_input
from .nodes import Graph, Node
from .reading import functions_named
from .rope import have_equal_angles, whole_of

_GROUPINGS = [(0, 1, 2)], [(0,), (1, 2)], [(0,), (1,), (2,)]
"""Self-attention, cross-attention, and any other."""
_FLATTEN = frozenset(functions_named("flatten reshape view"))


class _Part(NamedTuple):
    """The tokens of one stream, which are columns of its base, and perhaps normalised."""

    base: Node
    start: int
    shape: tuple
    norm: Norm | None = None
    is_flat: bool = False

    @property
    def width(self) -> int:
        return int(self.shape[2] * self.shape[3])


class _Chain(NamedTuple):
    """How the queries, the keys or the values are made."""

    parts: list[_Part]
    angles: Angles | None
    shared: tuple[Node, bool] | None
    """Its last call, if others read that too, and whether it has its heads first."""


class _Walk:
    """Back from attention. Casts to its dtype are passed, as the kernel rounds only at its end."""

    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        self.graph, self.dtype = graph, dtype

    def step(self, node: Node, is_heads_first: bool, kind: str) -> tuple[Node, bool] | None:
        found = whole_of(self.graph, node, is_heads_first)
        if found and found[0].kind == "cast" and found[0].dtype is self.dtype:
            return self.step(found[0].operands[0], found[1], kind)
        return found if found and found[0].kind == kind else None

    def columns(self, node: Node, is_heads_first: bool) -> _Part | None:
        place = views.locate(self.graph, node)
        base, shape, _, start = place = place.transposed() if is_heads_first else place
        (batch, length, heads, size), width = shape, base.shape[-1]
        is_cut = place == views.place(base, shape, (length * width, width, size, 1), start)
        fits = start + heads * size <= width and math.prod(base.shape) == batch * length * width
        return _Part(base, int(start), shape) if is_cut and fits else None

    def part(self, node: Node, is_heads_first: bool) -> _Part | None:
        if found := self.step(node, is_heads_first, "norm"):
            norm, x, *_ = found[0].operands
            part = self.columns(x, found[1])
            return part and part._replace(norm=norm)
        part = self.columns(node, is_heads_first)
        if part and part.base.kind == "norm" and part.base.shape == (*part.shape[:2], part.width):
            norm, x, *_ = part.base.operands
            x = views.view(self.graph, Tensor.unflatten, x, 2, tuple(map(int, part.shape[2:])))
            flat = self.columns(x, False)
            return flat._replace(norm=norm, is_flat=True) if flat else part
        return part

    def chain(self, node: Node, attention: Node) -> _Chain | None:
        last, angles, is_heads_first = whole_of(self.graph, node), None, False
        if found := self.step(node, False, "rope"):
            node, angles, regroups = found[0].operands
            if regroups or found[1]:
                return None
        pieces = [node]
        if (found := self.step(node, False, "cat")) and found[0].operands[1] == found[1] - 3:
            pieces, is_heads_first = found[0].operands[0], found[1]
        parts: list[Any] = [self.part(piece, is_heads_first) for piece in pieces]
        if not all(part and part.base.dtype is self.dtype for part in parts):
            return None
        computes = last is not None and last[0] is not parts[0].base
        is_shared = computes and any(x is not attention for x, _ in views.readers(last[0]))  # type: ignore[index]
        return _Chain(parts, angles, last if is_shared else None)


def _projected(graph: Graph, parts: list[_Part]) -> Node | None:
    """Their columns side by side, if no copy is needed."""
    first, width = parts[0], sum(part.width for part in parts)
    starts = [first.start + sum(part.width for part in parts[:at]) for at in range(len(parts))]
    layers: list[Any] = [as_linear(graph, part.base) for part in parts]
    are_whole = all(layers) and all(part.width == part.base.shape[-1] for part in parts)
    if all((x.base, x.start) == (first.base, at) for x, at in zip(parts, starts, strict=True)):
        joined = views.columns(graph, first.base, first.start, width)
    elif are_whole and len(set(layers)) == len(layers) and share_input(graph, layers):
        like = torch.Size((*first.base.shape[:-1], width)), first.base.dtype
        operands = [layer.operands[0] for layer in layers], rounded_input(graph, layers[0])
        joined = graph.call("fused", like, linear.project, *operands)
    else:
        return None
    if len(joined.shape) == 2 and first.shape[0] == 1:  # packed sequences
        joined = views.view(graph, Tensor.unsqueeze, joined, 0)
    return joined if joined.shape == (*first.shape[:2], width) else None


def _split(graph: Graph, chains: dict[int, _Chain]) -> list[Node] | None:
    """One call for these of q, k and v."""
    first = next(iter(chains.values()))
    angles, shapes = first.angles, [part.shape for part in first.parts]
    for at, chain in chains.items():
        wanted = angles if at < 2 else None
        if (chain.angles is None) != (wanted is None) or len(chain.parts) != len(shapes):
            return None
        if chain.angles and wanted and not have_equal_angles(graph, chain.angles, wanted):
            return None
    streams = []
    for parts in zip(*(chain.parts for chain in chains.values()), strict=True):
        flags = {part.is_flat for part in parts if part.norm}
        are_alike = all(
            x.shape[:2] + x.shape[3:] == parts[0].shape[:2] + shapes[0][3:] for x in parts
        )
        if len(flags) > 1 or not are_alike or (projected := _projected(graph, list(parts))) is None:
            return None
        norms = dict(zip(chains, (part.norm for part in parts), strict=True))
        streams.append(Stream(projected, tuple(map(norms.get, range(3))), True in flags))
    counts = [int(chains[at].parts[0].shape[2]) if at in chains else 0 for at in range(3)]
    heads = graph.call("tuple", (None, None), split_heads, streams, counts, angles)
    (batch, _, _, size), length = shapes[0], sum(shape[1] for shape in shapes)
    dtype = streams[0].projected.dtype
    likes = [(torch.Size((batch, length, count, size)), dtype) for count in counts]
    return [graph.item(heads, at, likes[at]) for at in chains]


def _is_idle(chain: _Chain | None) -> bool:
    return chain is None or not (chain.angles or chain.parts[0].norm or chain.parts[1:])


def _padded(graph: Graph, node: Node) -> Node | None:
    """It as [batch, length, heads, D]. Packed sequences have been flattened."""
    if len(node.shape) == 4:
        return node
    source = node.operands[0] if node.kind == "view" else node
    is_flattened = len(source.shape or ()) == 4 and source.shape[2:] == node.shape[1:]
    return source if is_flattened and node.call.function in _FLATTEN else None


def _replace(graph: Graph, node: Node, heads: list[Node], pairs: dict[Node, Node]) -> bool:
    if len(node.operands[0].shape) == 3:
        heads = [views.view(graph, Tensor.flatten, x, 0, 1) for x in heads]
    return graph.replace({**pairs, node: with_operands(graph, node, heads)})


def _fuse_groups(graph: Graph, node: Node, given: list[Node], groups: list[tuple]) -> bool:
    walk, heads, pairs = _Walk(graph, node.dtype), list(given), {}
    chains: list[Any] = [walk.chain(x, node) for x in given]
    for group in groups:
        if len(group) == 1 and _is_idle(chains[group[0]]):
            heads[group[0]] = views.same(graph, given[group[0]])
            continue
        is_known = all(chains[at] for at in group)
        made = _split(graph, {at: chains[at] for at in group}) if is_known else None
        if made is None and len(group) > 1:
            return False
        for at, new in zip(group, made or (), strict=False):
            if chains[at].shared is None:
                heads[at] = new
                continue
            old, is_heads_first = chains[at].shared
            if old.dtype is not new.dtype or old.is_written or old in pairs:
                return False
            new = views.transposed(graph, new) if is_heads_first else new
            pairs[old] = views.laid_out_like(graph, old, new)
    return heads != given and _replace(graph, node, heads, pairs)


def _described(node: Node) -> AttentionCall | None:
    """Its options, if `attend_joined` takes them and nothing reads the log-sum-exp."""
    (q, k, _), (_, args, options) = node.operands, node.call
    sinks, bias, slopes, seed = [*args[3:], *[None] * 4][:4]
    options = {"bias": bias, **options}
    is_aligned = options.pop("align", "bottom_right") == "bottom_right" or not options["causal"]
    is_usual = not (sinks or slopes or seed) and options.keys() <= {*AttentionCall._fields}
    reads_lse = node.shape is None and any(item.operands[1] for item in node.users)
    if not is_usual or reads_lse or len(q.shape) != 4:
        return None
    return AttentionCall(0, **options) if is_aligned or q.shape[1] == k.shape[1] else None


def _attend_joined(call: AttentionCall, projected: Tensor, *rest: Any, is_pair: bool) -> Any:
    out = attend_joined(call._replace(keys=projected.shape[1]), projected, *rest)
    return (out, None) if is_pair else out


def _fuse_plain(graph: Graph, node: Node, given: list[Node]) -> bool:
    """Heads without a norm or RoPE stay where they were projected, and so do their gradients."""
    call, walk = _described(node), _Walk(graph, node.dtype)
    parts: list[Any] = [walk.columns(x, False) for x in given]
    projection = "linear", node.dtype
    for first in (0, 1) if call else ():
        if not all(x and (x.base.kind, x.base.dtype) == projection for x in parts[first:]):
            continue
        is_alike = len({int(part.shape[3]) for part in parts[first:]}) == 1
        if is_alike and (projected := _projected(graph, parts[first:])):
            counts = [0] * first + [int(part.shape[2]) for part in parts[first:]]
            q = views.cast(graph, views.same(graph, given[0]), node.dtype) if first else None
            operands, is_pair = (call, projected, counts, q), node.shape is None
            new = graph.call("fused", node, _attend_joined, *operands, is_pair=is_pair)
            if graph.replace({node: new}):
                return True
    return False


def _fuse_latent(graph: Graph, node: Node, q: Node, k: Node, v: Node) -> bool:
    """All heads share the rotated end of their key. Its start is projected beside the value."""
    rotated, keys = whole_of(graph, q), whole_of(graph, k)
    joined = keys and views.joined_parts(keys[0])
    if not (rotated and rotated[0].kind == "rope" and keys and joined) or joined[2]:
        return False
    if rotated[1] or len(joined[0].shape) != 4 or len(joined[1].shape) != 4:
        return False
    start, end = [views.transposed(graph, x) if keys[1] else x for x in joined[:2]]
    shared = views.locate(graph, end)
    if shared.base.kind != "rope" or shared.base.shape != (*q.shape[:2], 1, end.shape[3]):
        return False
    if shared[2:] != views.dense(shared.base, shared.base.shape)[2:]:
        return False
    (x, angles, regroups), (key, *of_key) = rotated[0].operands, shared.base.operands
    values = views.transposed(graph, v) if keys[1] else v
    kv = views.side_by_side(graph, joined[0], values) if start.shape[:3] == q.shape[:3] else None
    is_alike = of_key[0].start == 0 and angles.start == start.shape[3] and regroups == of_key[1]
    is_alike = is_alike and have_equal_angles(graph, angles._replace(start=0), of_key[0])
    if not (kv and is_alike and x.dtype is kv.dtype is key.dtype is node.dtype):
        return False
    # The scores are the same whether or not both q and k regroup their pairs.
    kv = views.transposed(graph, kv) if keys[1] else kv
    key = views.view(graph, Tensor.select, key, 2, 0)
    heads = graph.call("tuple", (None, None), latent_heads, x, kv, key, angles)
    likes = [(x.shape, node.dtype) for x in (q, k, v)]
    return _replace(graph, node, [graph.item(heads, at, likes[at]) for at in range(3)], {})


def fuse_heads(graph: Graph, node: Node) -> None:
    given: list[Any] = [_padded(graph, x) for x in node.operands]
    if not all(given) or _fuse_latent(graph, node, *given) or _fuse_plain(graph, node, given):
        return
    for groups in _GROUPINGS:
        graph.sweep()
        if _fuse_groups(graph, node, given, groups):
            return
