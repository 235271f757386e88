"""`fmha_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from ...reference import attention as reference
from ...specs.attention import MAX_HEAD_DIM, PAGE_MULTIPLE
from ...specs.attention_parts import MAX_LENGTH
from ..checks import check_tensor, refuse, refuse_shape
from ..registry import Call
from . import split_keys
from .fmha import MASK, OUTPUTS
from .inputs import AttentionInputs
from .prepared import Prepared, lse_without_keys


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
        lse = inputs.q.new_empty(inputs.lse_shape, dtype=torch.float32)
        if inputs.q.numel() == 0 or inputs.k.numel() == 0 or self.capacity == 0:
            return inputs.q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
        cache = min(self.capacity, MAX_LENGTH), self.lengths, self.table
        return split_keys.attend(inputs, Prepared(inputs), lse, *cache, self.splits)
