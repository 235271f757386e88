"""Runs attention on Hopper."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.attention import Saved
from ...specs import attention as specs
from ...specs import attention_parts as parts
from ...specs import attention_rules as rules
from ...specs.attention import CHUNK_ROWS, MAX_HEAD_DIM, Heads, Problem
from ...specs.attention_parts import MAX_LENGTH
from ...specs.base import ceil_div
from ..checks import HALVES
from ..hardware import gpu_of
from ..launching import address, aligned, dtype_name, launch, round_up, trimmed
from .inputs import AttentionInputs

_SMALLEST_SCALE = 1e-30


def heads_of(tensor: Tensor) -> Heads:
    """Of four dimensions, or of three where it is packed."""
    (*sizes, width), size = tensor.shape, tensor.itemsize
    strides = [stride * size * (n > 1) for n, stride in zip(sizes, tensor.stride(), strict=False)]
    batch_stride, row_stride, head_stride = [0, *strides][-3:]
    return Heads(tensor.data_ptr(), batch_stride, row_stride, head_stride, width * size // 2)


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


def _padded_like(tensor: Tensor, width: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], round_up(width, 8)))


class _Prepared:
    """The inputs as the kernels take them. It keeps alive the copies that they point to."""

    def __init__(self, inputs: AttentionInputs) -> None:
        self._kept_alive: list[Tensor | None] = []
        q, self.scale, self.q_factor = positive_scale(inputs)
        self.q, self.k, self.v = self.rows(q), self.rows(inputs.k), self.rows(inputs.v)
        (batches, queries, heads), (keys, kv_heads) = (1, *q.shape)[-4:-1], self.v.shape[-3:-1]
        bounds = map(self.dense, inputs.bounds or ())
        self.problem = Problem(batches, inputs.sequences, queries, keys, heads, kv_heads, *bounds)
        self.band = parts.Band(**window_of(inputs, max(queries, keys)))
        self.processors = gpu_of(inputs.device).processors
        self.dtype = dtype_name(q.dtype, HALVES)
        self.head_dim, self.value_dim = rules.bucket(self.q.shape[-1], self.v.shape[-1])
        self.score_changes, self.dropout = softcap_of(inputs), None
        if inputs.bias is not None:
            self.score_changes += (self._bias(inputs.bias),)
        if (slopes := inputs.alibi_slopes) is not None:
            stride = heads if slopes.dim() == 2 else 0
            self.score_changes += (parts.Alibi(slopes=self.dense(slopes), sequence_stride=stride),)
        if probability := inputs.options.dropout_p:
            self.dropout = parts.Dropout(
                seed=address(inputs.dropout_seed),
                threshold=parts.drop_threshold(probability),
                keep_scale=parts.keep_scale(probability),
            )

    def rows(self, tensor: Tensor) -> Tensor:
        self._kept_alive.append(ready := aligned(tensor, round_up(tensor.shape[-1], 8)))
        return ready

    def dense(self, tensor: Tensor | None) -> int:
        self._kept_alive.append(None if tensor is None else tensor.contiguous())
        return address(self._kept_alive[-1])

    def _bias(self, bias: Tensor) -> parts.Bias:
        """The strides of its queries and keys must fit 31 bits."""
        if any(stride * bias.itemsize >= 2**31 for stride in bias.stride()[-2:]):
            self._kept_alive.append(bias := bias.contiguous())
        pairs = zip(bias.shape, bias.stride(), strict=True)
        strides = [0] * 4 + [stride * bias.itemsize * (size > 1) for size, stride in pairs]
        batch, head, query, key = strides[-4:]
        return parts.Bias(
            dtype_name(bias.dtype),
            per_query=query != 0,
            address=address(bias),
            batch_stride=batch,
            head_stride=head,
            query_stride=query,
            key_stride=key,
        )

    def fields(self) -> dict[str, Any]:
        """Those that the specs of both directions have."""
        return {
            "dtype": self.dtype,
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
            "score_changes": self.score_changes,
            "dropout": self.dropout,
            "mask": self.band,
            "problem": self.problem,
            "scale": self.scale,
            "q": heads_of(self.q),
            "k": heads_of(self.k),
        }


def forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    q, width = inputs.q, inputs.v.shape[-1]
    lse = q.new_empty(inputs.lse_shape, dtype=torch.float32)
    if q.numel() == 0 or inputs.k.numel() == 0:
        return q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
    ready, out = _Prepared(inputs), _padded_like(q, width)
    sinks = ready.dense(None if inputs.sinks is None else inputs.sinks.float())
    slices = [(ready.v, out)]
    if width > MAX_HEAD_DIM:
        slices = list(zip(*(t.split(MAX_HEAD_DIM, -1) for t in slices[0]), strict=True))
    for v, target in slices:
        spec = specs.AttentionForward(
            **ready.fields(), v=heads_of(v), out=heads_of(target), lse=address(lse), sinks=sinks
        )
        launch(rules.plan_forward(spec, ready.band, ready.processors), inputs.device)
    return trimmed(out, width), lse


def lse_without_keys(inputs: AttentionInputs, lse: Tensor) -> Tensor:
    if inputs.sinks is None:
        return lse.fill_(-math.inf)
    lse.copy_(inputs.sinks.unsqueeze(1))
    if inputs.bounds:
        rows, ends = torch.arange(lse.shape[1], device=lse.device), inputs.bounds[0]
        lse.masked_fill_((rows < ends[0]) | (rows >= ends[-1]), -math.inf)
    return lse


def backward(inputs: AttentionInputs, saved: Saved, returns_delta: bool) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and perhaps delta."""
    originals, device = (inputs.q, inputs.k, inputs.v), inputs.device
    if inputs.q.numel() == 0 or inputs.k.numel() == 0:
        delta = saved.lse.new_zeros(inputs.lse_shape)
        delta = delta if saved.grad_lse is None else torch.neg(saved.grad_lse, out=delta)
        return *(tensor.new_zeros(tensor.shape) for tensor in originals), *[delta] * returns_delta
    ready = _Prepared(inputs)
    problem, splits = ready.problem, rules.kv_head_splits(ready.problem, ready.processors)
    # One allocation holds each query's two corrections, and then its delta.
    statistics = saved.lse.new_empty((3, *inputs.lse_shape))
    shared: dict[str, Any] = ready.fields() | {
        "v": heads_of(ready.v),
        "out": heads_of(ready.rows(saved.out)),
        "grad_out": heads_of(ready.rows(saved.grad_out)),
        "lse": ready.dense(saved.lse),
        "grad_lse": ready.dense(saved.grad_lse),
        "corrections": address(statistics),
        "delta": address(statistics) + 8 * saved.lse.numel(),
    }
    grad_q = _padded_like(inputs.q, inputs.q.shape[-1])
    grad_k, grad_v = (
        tensor.new_empty((*tensor.shape[:-2], problem.kv_heads * splits, tensor.shape[-1]))
        for tensor in (ready.k, ready.v)
    )
    spec = specs.AttentionBackward(
        **shared, grad_q=heads_of(grad_q), grad_k=heads_of(grad_k), grad_v=heads_of(grad_v)
    )
    is_repeatable = inputs.deterministic or torch.are_deterministic_algorithms_enabled()
    passes = spec.passes(rules.prefers_one_pass(problem, ready.band) and not is_repeatable)
    if passes == ("qkv",):
        _one_pass(spec, shared, ready, splits)
    else:
        for gradients in passes:
            launch(rules.plan_pass(spec, ready.band, gradients, splits, ready.processors), device)
    if splits > 1:
        grad_k, grad_v = (sums.unflatten(-2, (-1, splits)).sum(-2) for sums in (grad_k, grad_v))
    if ready.q_factor != 1:
        grad_q *= ready.q_factor
    pairs = zip((grad_q, grad_k, grad_v), originals, strict=True)
    results = tuple(trimmed(gradient, original.shape[-1]) for gradient, original in pairs)
    return (*results, statistics[2].clone()) if returns_delta else results


def _one_pass(
    spec: specs.AttentionBackward, shared: dict[str, Any], ready: _Prepared, splits: int
) -> None:
    problem, device = spec.problem, ready.q.device
    chunks = ceil_div(problem.queries, CHUNK_ROWS) + bool(problem.query_bounds) * (
        problem.sequences + 2
    )
    shape = problem.batches, problem.heads, chunks, CHUNK_ROWS * spec.head_dim
    memory, chunk_bytes = ready.q.new_empty(shape, dtype=torch.float32), 4 * shape[3]
    copy = Heads(
        address(memory), problem.heads * chunks * chunk_bytes, chunk_bytes, chunks * chunk_bytes
    )
    launch(specs.AttentionDelta(**shared, grad_q=copy, chunks=chunks), device)
    main = replace(spec, grad_q=copy)
    launch(rules.plan_pass(main, ready.band, "qkv", splits, ready.processors), device)
    rounding = specs.AttentionRounding(
        spec.dtype,
        spec.head_dim,
        problem=problem,
        scale=spec.scale,
        copy=copy,
        chunks=chunks,
        grad_q=spec.grad_q,
    )
    launch(rounding, device)
