"""Chooses the attention kernels of a call, and how their tiles are dealt."""

from dataclasses import replace
from functools import cache, lru_cache

from .attention import (
    FORWARD_BUCKETS,
    MAX_HEAD_DIM,
    AttentionBackward,
    AttentionForward,
    Problem,
    Tiling,
)
from .attention_parts import Band, PairedTiles
from .base import ceil_div

_ONE_PASS_KEYS = 800
_EVERY_PAIR = 2**30


@cache
def bucket(head_dim: int, value_dim: int) -> tuple[int, int]:
    value_dim = min(value_dim, MAX_HEAD_DIM)
    return next(pair for pair in FORWARD_BUCKETS if pair[0] >= head_dim and pair[1] >= value_dim)


def _visible_keys(problem: Problem, band: Band, rows: int) -> float:
    """How many a tile of `rows` queries sees, on average."""
    # Work lies mostly in the longer of packed sequences.
    share = min(1 if problem.sequences == problem.batches else 2 / max(problem.sequences, 1), 1)
    keys = problem.keys * share
    if band.is_triangular:
        queries = problem.queries * share
        return min(keys, max(keys - queries / 2, keys / 2) + min(band.left, band.right) + rows / 2)
    return min(keys, band.left + band.right + rows)


def prefers_tall(problem: Problem, band: Band, processors: int) -> bool:
    def microseconds(rows: int, per_key: float, per_tile: float) -> float:
        spare = (problem.sequences - problem.batches) // 2
        tiles = problem.heads * (problem.batches * ceil_div(problem.queries, rows) + spare)
        return ceil_div(tiles, processors) * (
            per_key * _visible_keys(problem, band, rows) + per_tile
        )

    return microseconds(256, 0.0149, 1.9) < microseconds(128, 0.0094, 0.95)


def prefers_one_pass(problem: Problem, band: Band) -> bool:
    """One pass needs five MMAs and not seven, but clears and rounds an fp32 copy of dQ."""
    return _visible_keys(problem, band, 128) >= _ONE_PASS_KEYS


def plan_forward(spec: AttentionForward, band: Band, processors: int) -> AttentionForward:
    if spec.can_be_tall and prefers_tall(spec.problem, band, processors):
        spec = replace(spec, tall=True)
    return replace(spec, scheduler=paired_tiles(spec.problem, band, spec.tiling, processors))


def plan_pass(
    spec: AttentionBackward, band: Band, gradients: str, kv_splits: int, processors: int
) -> AttentionBackward:
    spec, problem = replace(spec, gradients=gradients), spec.problem
    if not spec.transposed:
        return replace(spec, scheduler=paired_tiles(problem, band, spec.tiling, processors))
    heads = problem.kv_heads * kv_splits
    # Out of step, each CTA would stream its query heads and their dQ from memory.
    needs_pairs = gradients == "qkv" and problem.heads > heads
    keys_as_rows = problem._replace(queries=problem.keys, heads=heads)
    scheduler = paired_tiles(keys_as_rows, band, spec.tiling, processors, needs_pairs)
    return replace(spec, scheduler=scheduler, members=problem.heads // heads)


def paired_tiles(
    problem: Problem, band: Band, tiling: Tiling, processors: int, needs_pairs: bool = False
) -> PairedTiles:
    """Where the L2 matters more than an even end, as with `needs_pairs`, all heads are paired."""
    tiles, heads = ceil_div(problem.queries, tiling.rows), problem.batches * problem.heads
    is_packed, head_pairs = bool(problem.query_bounds), 0
    ctas = processors if is_packed else min(processors, tiles * heads)
    if band.is_triangular:
        head_pairs = max(tiles * heads // (2 * ctas) - 1, 0) * ctas // tiles
        ends_evenly = tiles * heads >= 1.9 * ceil_div(tiles * heads, 2 * ctas) * ctas
        if ends_evenly and (needs_pairs or tiles <= tiling.paired_tiles):
            head_pairs = heads // 2
    return PairedTiles(
        ctas=ctas,
        heads=problem.heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        triangular=int(band.is_triangular),
        paired_heads=2 * head_pairs,
        pairs=_EVERY_PAIR if is_packed and band.is_triangular else head_pairs * tiles,
    )


@lru_cache(maxsize=1024)
def cache_splits(tiles: int, keys: int, processors: int) -> int:
    """Lengths are on the device, so this plans for a full cache."""

    def steps(splits: int) -> float:
        return ceil_div(tiles * splits, processors) * (keys / 128 / splits + 1.5)

    return min(range(1, min(max(keys // 128, 1), processors) + 1), key=steps)


def kv_head_splits(problem: Problem, processors: int) -> int:
    """Into how many parts a K/V head's query heads are divided, so that every SM has work."""
    tiles = problem.batches * problem.kv_heads * ceil_div(problem.keys, 128)
    group = problem.heads // problem.kv_heads
    enough = (splits for splits in range(1, group) if tiles * splits >= 1.9 * processors)
    return next((splits for splits in enough if group % splits == 0), group)
