"""Chooses the attention kernels of a call."""

from functools import cache
from typing import NamedTuple

from .attention import (
    FORWARD_BUCKETS,
    MAX_HEAD_DIM,
    AttentionBackward,
    AttentionForward,
    Problem,
)


class Variant(NamedTuple):
    """The fields of `Attention`, in a form that is quick to build and to hash."""

    dtype: str
    head_dim: int
    value_dim: int
    softcap: bool
    alibi: bool
    dropout: bool
    bias: str
    bias_per_query: bool


class Sizes(NamedTuple):
    batches: int
    """1 for packed sequences, whose `queries` and `keys` are totals."""
    sequences: int
    queries: int
    keys: int
    heads: int
    kv_heads: int


@cache
def bucket(head_dim: int, value_dim: int) -> tuple[int, int]:
    value_dim = min(value_dim, MAX_HEAD_DIM)
    return next(pair for pair in FORWARD_BUCKETS if pair[0] >= head_dim and pair[1] >= value_dim)


@cache
def _forward(variant: Variant) -> AttentionForward:
    return AttentionForward(*variant)


def choose_forward(variant: Variant, sizes: Sizes, problem: Problem) -> AttentionForward:
    return _forward(variant)


@cache
def _backward(variant: Variant, one_pass: bool) -> list[AttentionBackward]:
    return AttentionBackward(*variant).passes(one_pass)


def choose_backward(
    variant: Variant, sizes: Sizes, problem: Problem, deterministic: bool
) -> list[AttentionBackward]:
    return _backward(variant, not deterministic)


def kv_head_splits(sizes: Sizes, problem: Problem) -> int:
    """Into how many parts a K/V head's query heads are divided, so that every SM has work."""
    tiles, group = sizes.batches * sizes.kv_heads * -(-sizes.keys // 128), sizes.heads // sizes.kv_heads
    enough = (splits for splits in range(1, group) if tiles * splits >= 1.9 * problem.processors)
    return next((splits for splits in enough if group % splits == 0), group)
