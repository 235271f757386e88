"""`fmha_kvcache`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..specs import attention as specs
from ..specs import attention_rules as rules
from ..specs.attention import MAX_HEAD_DIM, MAX_LENGTH, PAGE_MULTIPLE
from .attention import MASK, OUTPUTS
from .attention_inputs import AttentionInputs
from .attention_launch import lse_without_keys, plain_problem
from .checks import HALVES, check_tensor, refuse, refuse_shape
from .launching import address, aligned, dtype_name, launch, round_up, trimmed
from .registry import Call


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
        scale, group = inputs.options.scale(inputs.q.shape[3]), heads // kv_heads
        q = inputs.q if scale > 0 else inputs.q * (-1 if scale else 0)
        q = q.unflatten(2, (kv_heads, group)).transpose(2, 3).flatten(1, 2)
        q, k, v = (aligned(t, round_up(t.shape[3], 8)) for t in (q, inputs.k, inputs.v))
        problem = plain_problem(inputs, abs(scale) or 1.0, max(queries, self.capacity))
        dtype, rows = dtype_name(q.dtype, HALVES), queries * group
        spec = specs.AttentionOverCache(
            dtype, *rules.bucket(q.shape[3], v.shape[3]), problem.softcap > 0
        )
        capacity, tiles = min(self.capacity, MAX_LENGTH), batches * kv_heads * -(-rows // 64)
        splits = self.splits or rules.cache_splits(
            tiles, min(capacity, problem.left + queries), problem.processors
        )
        lengths, table = (
            self.lengths.contiguous(),
            None if self.table is None else self.table.contiguous(),
        )
        table_stride = 0 if table is None else table.shape[1]
        page_size = MAX_LENGTH if table is None else slots
        cache = (
            address(lengths),
            capacity,
            address(table),
            table_stride,
            page_size,
            pages,
            splits,
            group,
        )
        parts = q.new_empty((batches * splits, rows, kv_heads, v.shape[3]))
        part_lses = lse.new_empty((batches * splits, kv_heads, rows))
        launch(spec, q, k, v, parts, part_lses, problem, cache, (_units(k), _units(v)))
        out = q.new_empty((batches, queries, heads, v.shape[3]))
        sinks = None if inputs.sinks is None else inputs.sinks.float().contiguous()
        launch(specs.AttentionMerge(dtype), parts, part_lses, out, lse, address(sinks))
        return trimmed(out, width), lse


def _units(cache: Tensor) -> tuple[int, int, int]:
    """A number of elements that divides the strides of pages and slots, and those strides in it."""
    page, slot = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit = math.gcd(page, slot) or 8
    if (cache.shape[0] * page + cache.shape[1] * slot) // unit >= 2**31 - 1:
        refuse("the stride of the cache", cache.stride(), "such that it spans under 2**31 rows")
    return unit, page // unit, slot // unit
