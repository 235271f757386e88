"""Runs the forward for few queries, on a cache or on plain keys: split-KV, with pack-GQA."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ...runtime.checks import refuse
from ...runtime.launching import ALIGNMENT, address, launch, trimmed
from ...specs.attention import kernels as specs
from ...specs.attention import rules
from ...specs.attention.kernels import MAX_HEAD_DIM, Pages, PageStrides
from ...specs.attention.parts import (
    MAX_LENGTH,
    Alibi,
    Bias,
    GroupedAlibi,
    GroupedBand,
    Problem,
    ScoreChange,
    SplitBlocks,
)
from ...specs.base import ceil_div
from .head_scales import described
from .inputs import AttentionInputs
from .prepared import Prepared, heads_of, launch_persistent, window_of

_MAX_ROWS = 2**31 - 1


def suits(ready: Prepared) -> bool:
    """Whether `fmha` should come here."""
    problem, changes = ready.problem, ready.score_changes
    if not rules.prefers_split_kv(problem, ready.band, ready.sms):
        return False
    spec = specs.AttentionForward(**ready.fields())
    by_head = any(isinstance(change, Bias) and change.head_stride for change in changes)
    return (
        spec.can_split_kv
        and not (by_head and problem.heads > problem.kv_heads)
        and ready.v.shape[3] <= MAX_HEAD_DIM
        and all(_page_strides(tensor)[1] < _MAX_ROWS for tensor in (ready.k, ready.v))
    )


@dataclass(frozen=True)
class Cache:
    capacity: int
    lengths: Tensor | None = None
    """Without them, each sequence has `capacity` keys."""
    table: Tensor | None = None
    starts: Tensor | None = None
    scale_k: Tensor | None = None
    scale_v: Tensor | None = None


def attend(
    inputs: AttentionInputs, ready: Prepared, lse: Tensor, cache: Cache, splits: int = 0
) -> tuple[Tensor, Tensor]:
    capacity, table = cache.capacity, cache.table
    batches, _, queries, _, heads, kv_heads, *_ = ready.problem
    (pages, slots, _, width), group, device = ready.v.shape, heads // kv_heads, inputs.device
    q = ready.rows(ready.q.unflatten(2, (kv_heads, group)).transpose(2, 3).flatten(1, 2))
    mask, rows = GroupedBand(**window_of(inputs, max(queries, capacity)), group=group), q.shape[1]
    tiles, keys = batches * kv_heads * ceil_div(rows, 64), min(capacity, mask.left + queries)
    splits = splits or rules.cache_splits(tiles, keys, ready.sms)
    out = q.new_empty((batches, queries, heads, width))
    kind: Any = specs.AttentionOverCache
    if inputs.k.itemsize == 1:
        scales = {"scale_k": described(cache.scale_k), "scale_v": described(cache.scale_v)}
        kind = partial(specs.AttentionOverNarrowCache, **scales)  # type: ignore[arg-type]
    spec = kind(
        ready.dtype,
        ready.head_dim,
        ready.value_dim,
        tuple(_by_groups(change, group) for change in ready.score_changes),
        mask=mask,
        iterator=SplitBlocks(splits=splits),
        problem=Problem(batches, batches, rows, capacity, kv_heads, kv_heads),
        scale=ready.scale,
        q=heads_of(q),
        k=heads_of(ready.k),
        v=heads_of(ready.v),
        pages=Pages(size=MAX_LENGTH)
        if table is None
        else Pages(ready.dense(table), table.shape[1], slots, pages),
        k_strides=_checked_strides(ready.k),
        v_strides=_checked_strides(ready.v),
    )
    scheduler = rules.cache_tiles(spec, tiles * splits, keys / splits, ready.sms)
    scheduler = replace(
        scheduler, lengths=ready.dense(cache.lengths), starts=ready.dense(cache.starts)
    )
    if spec.can_skip_merge and splits == queries == 1 and inputs.sinks is None:
        rows_of_out = heads_of(out.view(batches, kv_heads, group, width).transpose(1, 2))
        spec = replace(spec, scheduler=scheduler, out=rows_of_out, lse=address(lse), skips_merge=1)
        launch_persistent(spec, device)
        return trimmed(out, inputs.v.shape[3]), lse
    parts = q.new_empty((batches * splits, rows, kv_heads, width))
    part_lses = lse.new_empty((batches * splits, kv_heads, rows, 2))
    spec = replace(spec, scheduler=scheduler, out=heads_of(parts), lse=address(part_lses))
    launch_persistent(spec, device)
    merge = specs.AttentionMerge(
        ready.dtype,
        problem=Problem(batches, batches, queries, capacity, heads, kv_heads),
        splits=splits,
        part_outs=spec.out,
        part_lses=spec.lse,
        sinks=ready.dense(None if inputs.sinks is None else inputs.sinks.float()),
        out=heads_of(out),
        lse=address(lse),
    )
    launch(merge, device)
    return trimmed(out, inputs.v.shape[3]), lse


def _by_groups(change: ScoreChange, group: int) -> ScoreChange:
    if not isinstance(change, Alibi):
        return change
    return GroupedAlibi(slopes=change.slopes, sequence_stride=change.sequence_stride, group=group)


def _page_strides(cache: Tensor) -> tuple[PageStrides, int]:
    """Also how many of their units the cache spans."""
    page, slot = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit = math.gcd(page, slot) or ALIGNMENT // cache.itemsize
    span = (cache.shape[0] * page + cache.shape[1] * slot) // unit
    return PageStrides(unit * cache.itemsize, page // unit, slot // unit), span


def _checked_strides(cache: Tensor) -> PageStrides:
    strides, span = _page_strides(cache)
    if span >= _MAX_ROWS:
        refuse("the stride of the cache", cache.stride(), "such that it spans under 2**31 rows")
    return strides
