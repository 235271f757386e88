"""Chooses the attention kernels of a call."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

from .attention import (
    FORWARD_BUCKETS,
    MAX_HEAD_DIM,
    MAX_LENGTH,
    AttentionBackward,
    AttentionForward,
    Problem,
)

_ONE_PASS_KEYS = 800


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


def _visible_keys(sizes: Sizes, problem: Problem, rows: int) -> float:
    """How many a tile of `rows` queries sees, on average."""
    # Work lies mostly in the longer of packed sequences.
    share = min(1 if sizes.sequences == sizes.batches else 2 / max(sizes.sequences, 1), 1)
    keys = sizes.keys * share
    if (problem.left == MAX_LENGTH) != (problem.right == MAX_LENGTH):
        queries = sizes.queries * share
        return min(
            keys, max(keys - queries / 2, keys / 2) + min(problem.left, problem.right) + rows / 2
        )
    return min(keys, problem.left + problem.right + rows)


@cache
def _forwards(variant: Variant) -> list[Any]:
    return AttentionForward(*variant).relatives()


def choose_forward(variant: Variant, sizes: Sizes, problem: Problem) -> AttentionForward:
    def microseconds(rows: int, per_key: float, per_tile: float) -> float:
        spare = (sizes.sequences - sizes.batches) // 2
        tiles = sizes.heads * (sizes.batches * -(-sizes.queries // rows) + spare)
        return -(-tiles // problem.processors) * (
            per_key * _visible_keys(sizes, problem, rows) + per_tile
        )

    low, *tall = _forwards(variant)
    return (
        tall[0]
        if tall and microseconds(256, 0.0149, 1.9) < microseconds(128, 0.0094, 0.95)
        else low
    )


@cache
def _backward(variant: Variant, one_pass: bool) -> list[AttentionBackward]:
    return AttentionBackward(*variant).passes(one_pass)


def choose_backward(
    variant: Variant, sizes: Sizes, problem: Problem, deterministic: bool
) -> list[AttentionBackward]:
    """One pass needs five products and not seven, but clears and rounds an fp32 copy of dQ."""
    pays = _visible_keys(sizes, problem, 128) >= _ONE_PASS_KEYS
    return _backward(variant, pays and not deterministic)


@lru_cache(maxsize=1024)
def cache_splits(tiles: int, keys: int, processors: int) -> int:
    """Lengths are on the device, so this plans for a full cache."""

    def steps(splits: int) -> float:
        return -(-tiles * splits // processors) * (keys / 128 / splits + 1.5)

    return min(range(1, min(max(keys // 128, 1), processors) + 1), key=steps)


def kv_head_splits(sizes: Sizes, problem: Problem) -> int:
    """Into how many parts a K/V head's query heads are divided, so that every SM has work."""
    tiles, group = (
        sizes.batches * sizes.kv_heads * -(-sizes.keys // 128),
        sizes.heads // sizes.kv_heads,
    )
    enough = (splits for splits in range(1, group) if tiles * splits >= 1.9 * problem.processors)
    return next((splits for splits in enough if group % splits == 0), group)
