"""Runs attention on Hopper."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_float
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.attention import Saved
from ...runtime.launching import address, launch, trimmed
from ...specs.attention import kernels as specs
from ...specs.attention import rules
from ...specs.attention.kernels import CHUNK_ROWS, MAX_HEAD_DIM, Heads
from ...specs.base import ceil_div
from . import split_kv
from .inputs import AttentionInputs
from .prepared import Prepared, heads_of, launch_persistent, lse_without_keys, padded_like

Prepare = Callable[[AttentionInputs, bool], Prepared]
"""It takes the inputs, and whether this is the backward."""


def forward(inputs: AttentionInputs, prepare: Prepare = Prepared) -> tuple[Tensor, Tensor]:
    q, width = inputs.q, inputs.v.shape[-1]
    lse = q.new_empty(inputs.lse_shape, dtype=torch.float32)
    if q.numel() == 0 or inputs.k.numel() == 0:
        return q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
    ready = prepare(inputs, False)
    if split_kv.suits(ready):
        return split_kv.attend(inputs, ready, lse, split_kv.Cache(ready.problem.keys))
    out = padded_like(q, width)
    sinks = ready.dense(None if inputs.sinks is None else inputs.sinks.float())
    slices = [(ready.v, out)]
    if width > MAX_HEAD_DIM:
        slices = list(zip(*(t.split(MAX_HEAD_DIM, -1) for t in slices[0]), strict=True))
    for v, target in slices:
        spec = specs.AttentionForward(
            **ready.fields(), v=heads_of(v), out=heads_of(target), lse=address(lse), sinks=sinks
        )
        launch_persistent(rules.plan_forward(spec, ready.band, ready.sms), inputs.device)
    return trimmed(out, width), lse


def backward(
    inputs: AttentionInputs,
    saved: Saved,
    returns_delta: bool,
    prepare: Prepare = Prepared,
    targets: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and perhaps delta. They are the `targets` where they can be."""
    originals, device = (inputs.q, inputs.k, inputs.v), inputs.device
    if inputs.q.numel() == 0 or inputs.k.numel() == 0:
        delta = saved.lse.new_zeros(inputs.lse_shape)
        delta = delta if saved.grad_lse is None else torch.neg(saved.grad_lse, out=delta)
        return *(tensor.new_zeros(tensor.shape) for tensor in originals), *[delta] * returns_delta
    ready = prepare(inputs, True)
    problem = ready.problem
    splits = rules.kv_head_splits(problem, ready.q.shape[-1], ready.sms)
    if ready.bit_mask and ready.bit_mask.cells.heads > 1:
        splits = problem.heads // problem.kv_heads  # heads that share a tile must share its blocks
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
    grad_q = padded_like(inputs.q, inputs.q.shape[-1])
    grad_k, grad_v = (
        tensor.new_empty((*tensor.shape[:-2], problem.kv_heads * splits, tensor.shape[-1]))
        for tensor in (ready.k, ready.v)
    )
    if targets:
        pairs = zip(targets, (grad_q, grad_k, grad_v), strict=True)
        grad_q, grad_k, grad_v = (x if x.shape == new.shape else new for x, new in pairs)
    spec = specs.AttentionBackward(
        **shared,
        grad_q=heads_of(grad_q),
        grad_k=heads_of(grad_k),
        grad_v=heads_of(grad_v),
        power_scale=c_float(ready.scale).value * c_float(math.log2(math.e)).value,
    )
    passes = spec.passes(rules.prefers_one_pass(problem, ready.band) and not inputs.must_repeat)
    if passes == ("qkv",):
        _one_pass(spec, shared, ready, splits)
    else:
        for gradients in passes:
            launch_persistent(
                rules.plan_pass(spec, ready.band, gradients, splits, ready.sms), device
            )
    if splits > 1:
        grad_k, grad_v = (sums.unflatten(-2, (-1, splits)).sum(-2) for sums in (grad_k, grad_v))
    if ready.q_factor != 1:
        grad_q *= ready.q_factor
    pairs = zip((grad_q, grad_k, grad_v), originals, strict=True)
    results = tuple(trimmed(gradient, original.shape[-1]) for gradient, original in pairs)
    return (*results, statistics[2].clone()) if returns_delta else results


def _one_pass(
    spec: specs.AttentionBackward, shared: dict[str, Any], ready: Prepared, splits: int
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
    launch_persistent(rules.plan_pass(main, ready.band, "qkv", splits, ready.sms), device)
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
