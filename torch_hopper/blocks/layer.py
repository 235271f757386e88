"""A layer of two residual branches, attention and an MLP, with norms before, after or both.

    x --front--> q, k, v --attend--> --back--> out
           `---------- stream ---------'

It is cut there because a cache takes the keys and values, and gives longer ones. In a hybrid model,
a token mixer may stand in attention's place, and a layer may lack the MLP.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..functional.described_attention import AttentionCall, attend
from . import linear
from .attention import Attention, Heads, gated, make_heads
from .linear import AnyLinear
from .mixer import mix
from .mlp import Mlp, feed_forward
from .norm import AnyNorm, fork, normalise


class Branch(NamedTuple):
    before: AnyNorm | None
    block: Any
    """An `Attention`, a `Mixer`, an `Mlp` or a function."""
    after: AnyNorm | None
    multiplier: float = 1.0
    """Of its output."""


class Layer(NamedTuple):
    attention: Branch
    mlp: Branch | None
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
    mlp: Branch | None
    """Without a block, the back ends where that would begin."""
    is_gated: bool
    """Whether the front also gives a gate for attention's output."""


def _narrows(layer: Layer) -> bool:
    return layer.mlp is None or not layer.is_parallel or isinstance(layer.mlp.block, Mlp)


def halves_of(layer: Layer) -> tuple[Front, Back]:
    """For a layer whose attention is an `Attention`."""
    before, (heads, output), after, multiplier = layer.attention
    back = Back(Branch(None, output, after, multiplier), layer.mlp, heads.layout.is_gated)
    return Front(before, heads, _narrows(layer), layer.is_parallel), back


def add_branch(branch: Branch, source: Tensor, stream: Tensor) -> Tensor:
    """`source` has been through the norm before the block."""
    block: AnyLinear | Mlp = branch.block
    compute = partial(feed_forward if isinstance(block, Mlp) else linear.apply, block, source)  # type: ignore[arg-type]
    if branch.after is None and branch.multiplier == 1:
        return compute(stream)
    update = compute() if branch.after is None else normalise(branch.after, compute())
    return stream.add(update, alpha=branch.multiplier)


def run_front(front: Front, x: Tensor, tables: Any) -> tuple[Tensor, ...]:
    """q, k, v, any gate, the stream, and in a parallel layer the MLP's input."""
    source, stream = fork(front.norm, x, linear.gemm_dtype(x) if front.narrows else None)
    heads = make_heads(front.heads, source, tables)
    return (*heads, stream, source) if front.is_parallel else (*heads, stream)


def _run_mlp(
    branch: Branch | None, stream: Tensor, source: Tensor | None = None
) -> tuple[Tensor, ...]:
    if branch is None:
        return (stream,)
    if source is None:
        dtype = linear.gemm_dtype(stream) if isinstance(branch.block, Mlp) else None
        source, stream = fork(branch.before, stream, dtype)
    return (source, stream) if branch.block is None else (add_branch(branch, source, stream),)


def run_back(back: Back, attended: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    """The layer's output. Without the MLP's block, it gives that one's input and the stream.

    Args:
        rest: what the front has given after q, k and v.
    """
    if back.is_gated:
        attended, rest = gated(attended, rest[0]), rest[1:]
    return _run_mlp(back.mlp, add_branch(back.attention, attended.flatten(2), rest[0]), *rest[1:])


def run_whole(
    halves: tuple[Front, Back], x: Tensor, tables: Any, call: AttentionCall
) -> tuple[Tensor, ...]:
    q, k, v, *rest = run_front(halves[0], x, tables)
    return run_back(halves[1], attend(call, q, k, v), *rest)


def run_mixer_layer(
    layer: Layer, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, ...]:
    """For a layer that has a `Mixer`. It gives what `run_back` gives."""
    before, mixer, after, multiplier = layer.attention
    source, stream = fork(before, x, linear.gemm_dtype(x) if _narrows(layer) else None)
    mixed = mix(mixer, source, mask, cu_seqlens)
    stream = add_branch(Branch(None, mixer.output, after, multiplier), mixed, stream)
    return _run_mlp(layer.mlp, stream, source if layer.is_parallel else None)


def run_layer(layer: Layer, x: Tensor, tables: Any = None, attends: Any = None) -> Tensor:
    """Op by op. An `Attention` needs RoPE's tables, and the function `attends(q, k, v)`."""
    if isinstance(layer.attention.block, Attention):
        front, back = halves_of(layer)
        q, k, v, *rest = run_front(front, x, tables)
        return run_back(back, attends(q, k, v), *rest)[0]
    source, stream = fork(layer.attention.before, x, None)
    stream = add_branch(layer.attention, source, stream)
    return _run_mlp(layer.mlp, stream, source if layer.is_parallel else None)[0]
