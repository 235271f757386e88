"""Describes attention's inputs to its kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import (
    ALIGNMENT,
    address,
    aligned,
    dtype_name,
    is_aligned,
    launch,
    round_up,
)
from ...runtime.tile_counters import tile_counter_for
from ...specs.attention import kernels as specs
from ...specs.attention import parts, rules
from ...specs.attention.kernels import LISTED, Heads
from ...specs.attention.parts import MAX_LENGTH, Problem
from ...specs.dropout import drop_threshold, keep_scale
from .inputs import AttentionInputs

_SMALLEST_SCALE = 1e-30


def heads_of(tensor: Tensor) -> Heads:
    """The tensor has four dimensions, or three where it is packed."""
    (*sizes, width), size = tensor.shape, tensor.itemsize
    strides = [stride * size * (n > 1) for n, stride in zip(sizes, tensor.stride(), strict=False)]
    batch_stride, row_stride, head_stride = [0, *strides][-3:]
    return Heads(address(tensor), batch_stride, row_stride, head_stride, width * size // 2)


def aligned_rows(tensor: Tensor) -> Tensor:
    """8-bit tensors become bytes, which every op of PyTorch takes."""
    rows = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return aligned(rows, round_up(rows.shape[-1], ALIGNMENT // rows.itemsize))


def problem_of(inputs: AttentionInputs, *bounds: int) -> Problem:
    (batches, queries, heads), (keys, kv_heads) = (1, *inputs.q.shape)[-4:-1], inputs.v.shape[-3:-1]
    return Problem(batches, inputs.sequences, queries, keys, heads, kv_heads, *bounds)


def window_of(inputs: AttentionInputs, longest: int) -> dict[str, int]:
    """The fields of a band. A window that hides nothing counts as none."""
    options = inputs.options
    left, right = (n if 0 <= n < longest else MAX_LENGTH for n in (options.left, options.right))
    return {"left": left, "right": right, "top_left": int(options.top_left)}


def softcap_of(inputs: AttentionInputs) -> tuple[parts.ScoreChange, ...]:
    return (parts.Softcap(cap=inputs.options.softcap),) if inputs.options.softcap else ()


def positive_scale(inputs: AttentionInputs) -> tuple[Tensor, float, float]:
    """q, a scale that is safe to divide by, and the factor that has gone into q in exchange.

    Kernels take a row's max, and hide scores, before they scale. A factor of -1 or 0 is exact.
    """
    given = inputs.options.scale(inputs.q.shape[-1])
    scale = max(abs(given), _SMALLEST_SCALE) if given else 1.0
    return inputs.q if given == scale else inputs.q * (given / scale), scale, given / scale


def padded_like(tensor: Tensor, width: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], round_up(width, 8)))


def padded(entries: Sequence[int], zeros: tuple[int, ...]) -> tuple[int, ...]:
    """To the length of the spec's default, as a table has a fixed size."""
    return *entries, *zeros[len(entries) :]


def without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`, so that a copy is no larger than it must be."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = tensor.narrow(dim, 0, 1) if stride == 0 and size > 1 else tensor
    return tensor


def launch_persistent(spec: specs.Attention, device: torch.device) -> None:
    tile_counter = tile_counter_for(device, spec.scheduler.tile_counter.run)
    launch(replace(spec, scheduler=replace(spec.scheduler, tile_counter=tile_counter)), device)


class Prepared:
    """The inputs as the kernels take them. It keeps alive the copies that they point to."""

    def __init__(self, inputs: AttentionInputs, is_backward: bool = False) -> None:
        self._kept_alive: list[Tensor] = []
        q, self.scale, self.q_factor = positive_scale(inputs)
        self.q, self.k, self.v = self.rows(q), self.rows(inputs.k), self.rows(inputs.v)
        self.problem = problem_of(inputs, *map(self.dense, inputs.bounds or ()))
        self.band = parts.Band(**window_of(inputs, max(self.problem.queries, self.problem.keys)))
        self.sms = gpu_of(inputs.device).sms
        self.dtype = dtype_name(q.dtype, HALVES)
        self.head_dim, self.value_dim = rules.bucket(self.q.shape[-1], self.v.shape[-1])
        self._is_wide = is_backward and max(q.shape[-1], self.v.shape[-1]) > specs.MAX_HEAD_DIM
        if self._is_wide:
            self.head_dim, self.value_dim = specs.WIDE_BUCKET
        self.score_changes, self.dropout = softcap_of(inputs), None
        self.bit_mask: parts.BitMask | None = None
        """It takes the band's place."""
        if inputs.bias is not None:
            self.score_changes += (self._bias(inputs.bias),)
        if (slopes := inputs.alibi_slopes) is not None:
            stride = self.problem.heads if slopes.dim() == 2 else 0
            self.score_changes += (parts.Alibi(slopes=self.dense(slopes), sequence_stride=stride),)
        if probability := inputs.options.dropout_p:
            self.dropout = parts.Dropout(
                seed=address(inputs.dropout_seed),
                threshold=drop_threshold(probability),
                keep_scale=keep_scale(probability),
            )

    def keep(self, tensor: Tensor) -> Tensor:
        self._kept_alive.append(tensor)
        return tensor

    def rows(self, tensor: Tensor) -> Tensor:
        return self.keep(aligned_rows(tensor))

    def dense(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else address(self.keep(tensor.contiguous()))

    def _bias(self, bias: Tensor) -> parts.Bias:
        """The strides of its queries and keys must fit 31 bits."""
        bias = without_repeats(bias)
        if any(stride * bias.itemsize >= 2**31 for stride in bias.stride()[-2:]):
            bias = bias.contiguous()
        per_query, per_key = (size > 1 for size in (1, 1, *bias.shape)[-2:])
        if per_query and self._is_wide and bias.dtype == torch.bool:
            bias = bias.to(self.q.dtype).log()  # a block's bytes would be too few for TMA
        if per_query:
            rows = bias if per_key else bias.expand(*bias.shape[:-1], parts.REPEATED_KEYS)
            # TMA takes bytes in pairs.
            is_whole = is_aligned(rows) and rows.shape[-1] * rows.itemsize % 2 == 0
            bias = rows if is_whole else aligned(rows, round_up(rows.shape[-1], ALIGNMENT))
        self.keep(bias)
        pairs = zip(bias.shape, bias.stride(), strict=True)
        strides = [0] * 4 + [stride * bias.itemsize * (size > 1) for size, stride in pairs]
        batch, head, query, key = strides[-4:]
        return parts.Bias(
            dtype_name(bias.dtype),
            per_query,
            address=address(bias),
            batch_stride=batch,
            head_stride=head,
            query_stride=query,
            key_stride=key * per_key,
        )

    def fields(self) -> dict[str, Any]:
        """The fields that the forward's and the backward's specs share."""
        return {
            "dtype": self.dtype,
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
            "score_changes": self.score_changes,
            "dropout": self.dropout,
            **({"mask": self.band} if self.bit_mask is None else LISTED | {"mask": self.bit_mask}),
            "problem": self.problem,
            "scale": self.scale,
            "q": heads_of(self.q),
            "k": heads_of(self.k),
        }


def lse_without_keys(inputs: AttentionInputs, lse: Tensor) -> Tensor:
    if inputs.sinks is None:
        return lse.fill_(-math.inf)
    lse.copy_(inputs.sinks.unsqueeze(1))
    if inputs.bounds:
        rows, ends = torch.arange(lse.shape[1], device=lse.device), inputs.bounds[0]
        lse.masked_fill_((rows < ends[0]) | (rows >= ends[-1]), -math.inf)
    return lse
