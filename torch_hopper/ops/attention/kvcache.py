"""`fmha_kvcache`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...reference import attention as reference
from ...runtime.autocast import Autocast
from ...runtime.checks import check_tensor, refuse, refuse_shape
from ...runtime.op import Call
from ...specs.attention.kernels import MAX_HEAD_DIM, PAGE_MULTIPLE
from ...specs.attention.parts import MAX_LENGTH
from . import split_kv
from .flops import cache_flops
from .fmha import MASK, OUTPUTS
from .head_scales import check_scales, dequantised
from .inputs import E4M3, AttentionInputs
from .prepared import Prepared, lse_without_keys


# The options are not keyword-only, as tensors have been added after them.
class FmhaKvcache(
    Call,
    schema="fmha_kvcache(Tensor q, Tensor k_cache, Tensor v_cache, Tensor cache_seqlens,"
    f" Tensor? sinks=None, Tensor? block_table=None, {MASK}, int num_splits=0,"
    " Tensor? scale_k=None, Tensor? scale_v=None, Tensor? alibi_slopes=None,"
    f" Tensor? cache_leftpad=None) -> ({OUTPUTS})",
):
    autocast = Autocast(("q", "k_cache", "v_cache"))

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor,
        sinks: Tensor | None = None,
        table: Tensor | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        align: str = "bottom_right",
        softcap: float = 0.0,
        num_splits: int = 0,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        slopes: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> None:
        self.inputs = AttentionInputs(
            *(q, k, v, None, sinks, None, slopes, None),
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            align=align,
            softcap=softcap,
            paged=table is not None,
            key_dtypes=(q.dtype, E4M3),
        )
        self.splits, self.device = num_splits, q.device
        for name, tensor in (("cache_seqlens", lengths), ("cache_leftpad", starts)):
            if tensor is not None:
                check_tensor(name, tensor, q.device, (torch.int32,), q.shape[:1])
        for name, tensor in (("q", q), ("v_cache", v)):
            if tensor.shape[3] > MAX_HEAD_DIM:
                refuse(f"the head dimension of {name}", tensor.shape[3], f"at most {MAX_HEAD_DIM}")
        if not 0 <= num_splits <= 1024:
            refuse("num_splits", num_splits, "0, which chooses, or 1 to 1024")
        if k.dtype != E4M3 and not (scale_k is None and scale_v is None):
            refuse("the dtype of k_cache", k.dtype, f"{E4M3} beside scale_k or scale_v")
        check_scales(self.inputs, scale_k=scale_k, scale_v=scale_v)
        self.cache = split_kv.Cache(k.shape[1], lengths, table, starts, scale_k, scale_v)
        if table is not None:
            self._check_pages(table, k.shape[1])
            self.cache = replace(self.cache, capacity=k.shape[1] * table.shape[1])

    def _check_pages(self, table: Tensor, size: int) -> None:
        batches = self.inputs.sequences
        check_tensor("block_table", table, self.device, (torch.int32,))
        if table.dim() != 2 or table.shape[0] != batches:
            refuse_shape("block_table", table, f"[{batches}, pages of a sequence]")
        # Keys come in pieces, which must not cross from one page to the next.
        if size % PAGE_MULTIPLE != 0:
            refuse("the page size", size, f"a multiple of {PAGE_MULTIPLE}")
        if table.shape[1] > 1 and self.cache.starts is not None:
            refuse("cache_leftpad", "given", "None where a sequence has several pages")

    def flops(self) -> int:
        assert self.cache.lengths is not None
        return cache_flops(self.inputs, self.cache.lengths, self.cache.capacity)

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.inputs.new_outputs()

    def reference(self) -> tuple[Tensor, Tensor]:
        inputs, cache, (out, lse) = self.inputs, self.cache, self.allocate()
        assert cache.lengths is not None
        for index, length in enumerate(cache.lengths.clamp(0, cache.capacity).tolist()):
            sequence, slopes = slice(index, index + 1), inputs.alibi_slopes
            pages = (
                sequence if cache.table is None else cache.table[index].clamp(0, len(inputs.k) - 1)
            )
            first = 0 if cache.starts is None else max(int(cache.starts[index]), 0)
            k, v = (
                dequantised(rows[pages].flatten(0, 1)[None, first:length], scale, sequence)
                for rows, scale in ((inputs.k, cache.scale_k), (inputs.v, cache.scale_v))
            )
            slopes = slopes[sequence] if slopes is not None and slopes.dim() == 2 else slopes
            operands = reference.Operands(inputs.q[sequence], k, v, None, slopes, None)
            reference.forward(
                operands, None, inputs.sinks, inputs.options, out[sequence], lse[sequence]
            )
        return out, lse

    def launch(self) -> tuple[Tensor, Tensor]:
        inputs, capacity = self.inputs, min(self.cache.capacity, MAX_LENGTH)
        lse = inputs.q.new_empty(inputs.lse_shape, dtype=torch.float32)
        if inputs.q.numel() == 0 or inputs.k.numel() == 0 or capacity == 0:
            return inputs.q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
        cache = replace(self.cache, capacity=capacity)
        return split_kv.attend(inputs, Prepared(inputs), lse, cache, self.splits)
