"""A layer of two residual branches, attention and an MLP, with norms before, after or both.

    x --front--> q, k, v --attend--> --back--> out
           `---------- stream ---------'

It is cut there because a cache takes the keys and values, and gives longer ones.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..functional.described_attention import AttentionCall, attend
from . import linear
from .attention import Attention, Heads, make_heads
from .linear import AnyLinear
from .mlp import Mlp, feed_forward
from .norm import AnyNorm, fork, normalise


class Branch(NamedTuple):
    before: AnyNorm | None
    block: Any
    """An `Attention`, an `Mlp` or a function."""
    after: AnyNorm | None
    multiplier: float = 1.0
    """Of its output."""


class Layer(NamedTuple):
    attention: Branch
    mlp: Branch
    is_parallel: bool = False
    """Whether the MLP reads what attention reads."""


class Front(NamedTuple):
    norm: AnyNorm | None
    heads: Heads
    narrows: bool
    """Whether all who read the norm's output would only round it for their GEMMs."""
    is_parallel: bool


class Back(NamedTuple):
    attention: Branch
    """Its block is the output's linear layer."""
    mlp: Branch
    """Without a block, the back ends where that would begin."""


def halves_of(layer: Layer) -> tuple[Front, Back]:
    """For a layer whose attention is an `Attention`."""
    before, (heads, output), after, multiplier = layer.attention
    narrows = not layer.is_parallel or isinstance(layer.mlp.block, Mlp)
    back = Back(Branch(None, output, after, multiplier), layer.mlp)
    return Front(before, heads, narrows, layer.is_parallel), back


def add_branch(branch: Branch, source: Tensor, stream: Tensor) -> Tensor:
    """`source` has been through the norm before the block."""
    block: AnyLinear | Mlp = branch.block
    compute = partial(feed_forward if isinstance(block, Mlp) else linear.apply, block, source)  # type: ignore[arg-type]
    if branch.after is None and branch.multiplier == 1:
        return compute(stream)
    update = compute() if branch.after is None else normalise(branch.after, compute())
    return stream.add(update, alpha=branch.multiplier)


def run_front(front: Front, x: Tensor, tables: Any) -> tuple[Tensor, ...]:
    """q, k, v, the stream, and in a parallel layer the MLP's input."""
    source, stream = fork(front.norm, x, linear.gemm_dtype(x) if front.narrows else None)
    heads = make_heads(front.heads, source, tables)
    return (*heads, stream, source) if front.is_parallel else (*heads, stream)


def _run_mlp(branch: Branch, stream: Tensor, source: Tensor | None) -> tuple[Tensor, ...]:
    if source is None:
        dtype = linear.gemm_dtype(stream) if isinstance(branch.block, Mlp) else None
        source, stream = fork(branch.before, stream, dtype)
    return (source, stream) if branch.block is None else (add_branch(branch, source, stream),)


def run_back(
    back: Back, attended: Tensor, stream: Tensor, source: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The layer's output. Without an MLP, it gives that one's input and the stream."""
    return _run_mlp(back.mlp, add_branch(back.attention, attended.flatten(2), stream), source)


def run_whole(
    halves: tuple[Front, Back], x: Tensor, tables: Any, call: AttentionCall
) -> tuple[Tensor, ...]:
    q, k, v, *rest = run_front(halves[0], x, tables)
    return run_back(halves[1], attend(call, q, k, v), *rest)


def run_layer(layer: Layer, x: Tensor, tables: Any = None, mix: Any = None) -> Tensor:
    """Op by op. An `Attention` needs RoPE's tables, and `mix(q, k, v)`, which attends."""
    if isinstance(layer.attention.block, Attention):
        front, back = halves_of(layer)
        q, k, v, *rest = run_front(front, x, tables)
        return run_back(back, mix(q, k, v), *rest)[0]
    source, stream = fork(layer.attention.before, x, None)
    stream = add_branch(layer.attention, source, stream)
    return _run_mlp(layer.mlp, stream, source if layer.is_parallel else None)[0]
