"""Chooses the attention kernels of a call, and how their tiles are scheduled."""

import math
from dataclasses import replace
from functools import cache, lru_cache

from ..base import ceil_div
from ..tile_counter import TileCounter, run_length
from .kernels import FORWARD_BUCKETS, MAX_HEAD_DIM, Attention, AttentionBackward, AttentionForward
from .parts import Band, Bias, CacheTiles, ListedTiles, PairedTiles, Problem, Scheduler

_ONE_PASS_KEYS = 800
_SPLIT_KV = 512
_FORWARD_LEAD = 256
"""The earlier a CTA fetches its next tile, the less evenly the SMs finish."""
_SCAN_LEAD, _SCAN_SHARE = 64, 1 / 16
"""So many more columns, and this share of a tile's, hide the reading of its padding mask."""
_EVERY_PAIR = 2**30
_SECTOR_BYTES = 32
_SHORT_TILE_ELEMENTS = 150_000
"""Of queries, which a tile of keys streams in 40 µs. Summing its parts would take half of that."""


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


def prefers_tall(problem: Problem, band: Band, sms: int) -> bool:
    def microseconds(rows: int, per_key: float, per_tile: float) -> float:
        spare = (problem.sequences - problem.batches) // 2
        tiles = problem.heads * (problem.batches * ceil_div(problem.queries, rows) + spare)
        return ceil_div(tiles, sms) * (per_key * _visible_keys(problem, band, rows) + per_tile)

    return microseconds(256, 0.0149, 1.9) < microseconds(128, 0.0094, 0.95)


def prefers_one_pass(problem: Problem, band: Band) -> bool:
    """One pass needs five MMAs and not seven, but clears and rounds an fp32 copy of dQ."""
    return _visible_keys(problem, band, 128) >= _ONE_PASS_KEYS


def prefers_split_kv(problem: Problem, band: Band, sms: int) -> bool:
    """For few queries. It has pack-GQA and fills more SMs, but must merge its splits."""
    keys, rows = int(_visible_keys(problem, band, 0)), problem.queries * problem.heads
    gains_by_pack_gqa = problem.queries == 1 and problem.heads > problem.kv_heads
    is_short = keys < _SPLIT_KV and not gains_by_pack_gqa
    if problem.query_bounds or is_short or 4 * problem.queries > keys:
        return False
    whole_tiles = problem.batches * problem.heads * ceil_div(problem.queries, 128)
    tiles = problem.batches * problem.kv_heads * ceil_div(rows // problem.kv_heads, 64)
    splits = cache_splits(tiles, keys, sms)
    merge = 3 + 1.5 * splits * problem.batches * rows / (128 * sms)
    steps = 0.8 * _split_steps(tiles, keys, splits, sms) + merge
    return steps < 0.9 * ceil_div(whole_tiles, sms) * (keys / 128 + 1)


def plan_forward(spec: AttentionForward, band: Band, sms: int) -> AttentionForward:
    if (spec.k.head_stride | spec.k.row_stride) % _SECTOR_BYTES:
        spec = spec.in_wide_panels()
    if spec.can_be_tall and prefers_tall(spec.problem, band, sms):
        spec = replace(spec, tall=True)
    return replace(spec, scheduler=_scheduler(spec, spec.problem, band, sms))


def plan_pass(
    spec: AttentionBackward, band: Band, gradients: str, kv_splits: int, sms: int
) -> AttentionBackward:
    spec, problem = spec.for_pass(gradients), spec.problem
    if not spec.transposed:
        return replace(spec, scheduler=_scheduler(spec, problem, band, sms))
    heads = problem.kv_heads * kv_splits
    # Out of step, each CTA would stream its query heads and their dQ from memory.
    needs_pairs = gradients == "qkv" and problem.heads > heads
    keys_as_rows = problem._replace(queries=problem.keys, keys=problem.queries, heads=heads)
    scheduler = _scheduler(spec, keys_as_rows, band, sms, needs_pairs)
    return replace(spec, scheduler=scheduler, members=problem.heads // heads)


def _scheduler(
    spec: Attention, problem: Problem, band: Band, sms: int, needs_pairs: bool = False
) -> Scheduler:
    if not spec.is_listed:
        return paired_tiles(spec, problem, band, sms, needs_pairs)
    tiles, heads = ceil_div(problem.queries, spec.tiling.rows), problem.batches * problem.heads
    ctas = min(sms, tiles * heads)
    # Sorted tiles even out the end, but they share less of the L2.
    sorted_heads = max(2 * ctas // tiles, int(tiles * heads < 32 * ctas))
    return ListedTiles(
        tile_counter=TileCounter(
            run=run_length(tiles * heads / ctas, math.inf)
        ),  # any tile may be long
        ctas=ctas,
        heads=problem.heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        sorted_heads=min(sorted_heads, heads),
    )


def paired_tiles(
    spec: Attention, problem: Problem, band: Band, sms: int, needs_pairs: bool = False
) -> PairedTiles:
    """Where the L2 matters more than an even end, as with `needs_pairs`, all heads are paired."""
    tiling = spec.tiling
    tiles, heads = ceil_div(problem.queries, tiling.rows), problem.batches * problem.heads
    is_packed, head_pairs = bool(problem.query_bounds), 0
    ctas = sms if is_packed else min(sms, tiles * heads)
    if band.is_triangular:
        head_pairs = max(tiles * heads // (2 * ctas) - 1, 0) * ctas // tiles
        ends_evenly = tiles * heads >= 1.9 * ceil_div(tiles * heads, 2 * ctas) * ctas
        if ends_evenly and (needs_pairs or tiles <= tiling.paired_tiles):
            head_pairs = heads // 2
    # A bias that all batches share is then read from memory once.
    biases = (change for change in spec.score_changes if isinstance(change, Bias))
    shares_bias = any(b.per_query and b.head_stride and not b.batch_stride for b in biases)
    tile_count = heads * (tiles + problem.sequences - problem.batches)
    columns = _visible_keys(problem, band, tiling.rows)
    lead = PairedTiles.lead if isinstance(spec, AttentionBackward) else _FORWARD_LEAD
    if spec.padding and not (isinstance(spec, AttentionBackward) and spec.transposed):
        lead += int(_SCAN_LEAD + _SCAN_SHARE * columns)
    return PairedTiles(
        tile_counter=_tile_counter(spec, tile_count / ctas, columns),
        lead=lead,
        batches_first=int(shares_bias),
        ctas=ctas,
        heads=problem.heads,
        heads_per_kv_head=problem.heads // problem.kv_heads,
        triangular=int(band.is_triangular),
        paired_heads=2 * head_pairs,
        pairs=_EVERY_PAIR if is_packed and band.is_triangular else head_pairs * tiles,
    )


def _tile_counter(spec: Attention, waves: float, columns: float) -> TileCounter:
    """Their counter is left to the launch."""
    tile_cycles = spec.tiling.rows * columns * (spec.head_dim + spec.value_dim) / 2048
    return TileCounter(run=run_length(waves, tile_cycles + 2000))


def cache_tiles(spec: Attention, tiles: int, keys: float, sms: int) -> CacheTiles:
    tile_counter = _tile_counter(
        spec, tiles / sms, 4 * keys
    )  # memory is the limit, and not the MMAs
    return CacheTiles(ctas=min(tiles, sms), tile_counter=tile_counter)


def _split_steps(tiles: int, keys: int, splits: int, sms: int) -> float:
    return ceil_div(tiles * splits, sms) * (keys / 128 / splits + 1.5)


@lru_cache(maxsize=1024)
def cache_splits(tiles: int, keys: int, sms: int) -> int:
    """Lengths are on the device, so this plans for a full cache."""
    most = min(max(keys // 128, 1), sms)
    # Only the most splits that fit each number of waves can be the best.
    filling = (min(max(waves * sms // tiles, 1), most) for waves in range(1, 33))
    candidates = sorted({1, *filling})
    return min(candidates, key=lambda splits: _split_steps(tiles, keys, splits, sms))


def kv_head_splits(problem: Problem, head_dim: int, sms: int) -> int:
    """Into how many parts a K/V head's query heads are divided, so that every SM has work."""
    tiles = problem.batches * problem.kv_heads * ceil_div(problem.keys, 128)
    group = problem.heads // problem.kv_heads
    if group * max(problem.queries, 128) * head_dim < _SHORT_TILE_ELEMENTS:
        return 1
    enough = (splits for splits in range(1, group) if tiles * splits >= 1.9 * sms)
    return next((splits for splits in enough if group % splits == 0), group)
