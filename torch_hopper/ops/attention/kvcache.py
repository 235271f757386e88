"""`fmha_kvcache`."""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import attention as reference
from ...specs import attention as specs
from ...specs import attention_rules as rules
from ...specs.attention import MAX_HEAD_DIM, PAGE_MULTIPLE, Pages, PageStrides, Problem
from ...specs.attention_parts import MAX_LENGTH, CacheTiles, GroupedBand, SplitBlocks
from ...specs.base import ceil_div
from ..checks import HALVES, check_tensor, refuse, refuse_shape
from ..hardware import gpu_of
from ..launching import address, aligned, dtype_name, launch, round_up, trimmed
from ..registry import Call
from .fmha import MASK, OUTPUTS
from .inputs import AttentionInputs
from .launch import heads_of, lse_without_keys, positive_scale, softcap_of, window_of


class FmhaKvcache(
    Call,
    schema="fmha_kvcache(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens,"
    f" Tensor? sinks=None, Tensor? block_table=None, *, {MASK}, int num_splits=0) -> ({OUTPUTS})",
):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor,
        sinks: Tensor | None = None,
        table: Tensor | None = None,
        *,
        num_splits: int = 0,
        **options: Any,
    ) -> None:
        self.inputs = AttentionInputs(
            q, k, v, None, sinks, None, None, None, paged=table is not None, **options
        )
        self.lengths, self.table, self.splits, self.device = lengths, table, num_splits, q.device
        check_tensor("cache_seqlens", lengths, q.device, (torch.int32,), q.shape[:1])
        for name, tensor in (("q", q), ("v_cache", v)):
            if tensor.shape[3] > MAX_HEAD_DIM:
                refuse(f"the head dimension of {name}", tensor.shape[3], f"at most {MAX_HEAD_DIM}")
        if not 0 <= num_splits <= 1024:
            refuse("num_splits", num_splits, "0, which chooses, or 1 to 1024")
        self.capacity = k.shape[1]
        if table is not None:
            check_tensor("block_table", table, q.device, (torch.int32,))
            if table.dim() != 2 or table.shape[0] != q.shape[0]:
                refuse_shape("block_table", table, f"[{q.shape[0]}, pages of a sequence]")
            if k.shape[1] % PAGE_MULTIPLE != 0:
                refuse("the page size", k.shape[1], f"a multiple of {PAGE_MULTIPLE}")
            self.capacity = k.shape[1] * table.shape[1]

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.inputs.new_outputs()

    def reference(self) -> tuple[Tensor, Tensor]:
        inputs, (out, lse) = self.inputs, self.allocate()
        for index, length in enumerate(self.lengths.clamp(0, self.capacity).tolist()):
            own = slice(index, index + 1)
            pages = own if self.table is None else self.table[index].clamp(0, len(inputs.k) - 1)
            k, v = (cache[pages].flatten(0, 1)[None, :length] for cache in (inputs.k, inputs.v))
            operands = reference.Operands(inputs.q[own], k, v, None, None, None)
            reference.forward(operands, None, inputs.sinks, inputs.options, out[own], lse[own])
        return out, lse

    def launch(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        (batches, queries, heads, _), (pages, slots, kv_heads, width) = (
            inputs.q.shape,
            inputs.v.shape,
        )
        lse = inputs.q.new_empty(inputs.lse_shape, dtype=torch.float32)
        if inputs.q.numel() == 0 or inputs.k.numel() == 0 or self.capacity == 0:
            return inputs.q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
        (q, scale, _), group = positive_scale(inputs), heads // kv_heads
        q = q.unflatten(2, (kv_heads, group)).transpose(2, 3).flatten(1, 2)
        q, k, v = (aligned(t, round_up(t.shape[3], 8)) for t in (q, inputs.k, inputs.v))
        dtype, rows, capacity = (
            dtype_name(q.dtype, HALVES),
            queries * group,
            min(self.capacity, MAX_LENGTH),
        )
        mask = GroupedBand(**window_of(inputs, max(queries, capacity)), group=group)
        tiles, processors = batches * kv_heads * ceil_div(rows, 64), gpu_of(self.device).processors
        splits = self.splits or rules.cache_splits(
            tiles, min(capacity, mask.left + queries), processors
        )
        lengths, table = (
            self.lengths.contiguous(),
            None if self.table is None else self.table.contiguous(),
        )
        parts = q.new_empty((batches * splits, rows, kv_heads, v.shape[3]))
        part_lses = lse.new_empty((batches * splits, kv_heads, rows, 2))
        spec = specs.AttentionOverCache(
            dtype,
            *rules.bucket(q.shape[3], v.shape[3]),
            softcap_of(inputs),
            mask=mask,
            iterator=SplitBlocks(splits=splits),
            scheduler=CacheTiles(ctas=min(tiles * splits, processors), lengths=address(lengths)),
            problem=Problem(batches, batches, rows, capacity, kv_heads, kv_heads),
            scale=scale,
            q=heads_of(q),
            k=heads_of(k),
            v=heads_of(v),
            out=heads_of(parts),
            lse=address(part_lses),
            pages=Pages(size=MAX_LENGTH)
            if table is None
            else Pages(address(table), table.shape[1], slots, pages),
            k_strides=_page_strides(k),
            v_strides=_page_strides(v),
        )
        launch(spec, self.device)
        out = q.new_empty((batches, queries, heads, v.shape[3]))
        sinks = None if inputs.sinks is None else inputs.sinks.float().contiguous()
        merge = specs.AttentionMerge(
            dtype,
            problem=Problem(batches, batches, queries, capacity, heads, kv_heads),
            splits=splits,
            part_outs=spec.out,
            part_lses=spec.lse,
            sinks=address(sinks),
            out=heads_of(out),
            lse=address(lse),
        )
        launch(merge, self.device)
        return trimmed(out, width), lse


def _page_strides(cache: Tensor) -> PageStrides:
    page, slot = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit = math.gcd(page, slot) or 8
    if (cache.shape[0] * page + cache.shape[1] * slot) // unit >= 2**31 - 1:
        refuse("the stride of the cache", cache.stride(), "such that it spans under 2**31 rows")
    return PageStrides(unit * cache.itemsize, page // unit, slot // unit)
