"""Runs attention on Hopper."""

import math

import torch
from torch import Tensor

from ..reference.attention import Saved
from ..specs import attention as specs
from ..specs import attention_rules as rules
from ..specs.attention import CHUNK_ROWS, MAX_HEAD_DIM, MAX_LENGTH, Problem
from .attention_inputs import AttentionInputs
from .checks import HALVES
from .hardware import processors
from .launching import address, aligned, dtype_name, launch, round_up, trimmed


def plain_problem(inputs: AttentionInputs, scale: float, longest: int) -> Problem:
    """Without any optional tensor. A window that hides nothing counts as none."""
    options = inputs.options
    left = options.left if 0 <= options.left < longest else MAX_LENGTH
    right = options.right if 0 <= options.right < longest else MAX_LENGTH
    return Problem(
        processors(inputs.device),
        inputs.sequences,
        left,
        right,
        int(options.top_left),
        scale,
        options.softcap,
    )


class _Prepared:
    """The inputs as the kernels take them. It keeps alive the copies that `problem` points to."""

    def __init__(self, inputs: AttentionInputs, scale: float) -> None:
        options = inputs.options
        self.packed = inputs.bounds is not None
        self.q, self.k, self.v = self.rows(inputs.q), self.rows(inputs.k), self.rows(inputs.v)
        batches, queries, heads, head_dim = self.q.shape
        _, keys, kv_heads, value_dim = self.v.shape
        bounds = [ends.contiguous() for ends in inputs.bounds] if inputs.bounds else [None, None]
        sinks = None if inputs.sinks is None else inputs.sinks.float().contiguous()
        slopes = None if inputs.alibi_slopes is None else inputs.alibi_slopes.contiguous()
        bias, bias_strides = inputs.bias, [0] * 4
        if bias is not None:
            bias, bias_strides = _broadcast_bias(bias)
        self._kept_alive = bounds, sinks, slopes, bias
        self.problem = plain_problem(inputs, scale, max(queries, keys))
        if (
            self.packed
            or options.dropout_p
            or not (sinks is None and slopes is None and bias is None)
        ):
            fields: tuple = (
                *self.problem[:7],
                *map(address, (*bounds, sinks, slopes, inputs.dropout_seed, bias)),
                heads if slopes is not None and slopes.dim() == 2 else 0,
                specs.drop_threshold(options.dropout_p),
                specs.keep_scale(options.dropout_p),
                *bias_strides,
            )
            self.problem = Problem(*fields)
        self.variant = rules.Variant(
            dtype_name(self.q.dtype, HALVES),
            *rules.bucket(head_dim, value_dim),
            options.softcap > 0,
            slopes is not None,
            options.dropout_p > 0,
            "none" if bias is None else dtype_name(bias.dtype),
            bias_strides[2] != 0,
        )
        self.sizes = rules.Sizes(batches, inputs.sequences, queries, keys, heads, kv_heads)

    def batched(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if self.packed else tensor

    def rows(self, tensor: Tensor) -> Tensor:
        return aligned(self.batched(tensor), round_up(tensor.shape[-1], 8))


def _broadcast_bias(bias: Tensor) -> tuple[Tensor, list[int]]:
    """The bias, and its four strides in bytes. Those of queries and keys must fit 31 bits."""
    if any(stride * bias.itemsize >= 2**31 for stride in bias.stride()[-2:]):
        bias = bias.contiguous()
    pairs = zip(bias.shape, bias.stride(), strict=True)
    strides = [0 if size == 1 else stride * bias.itemsize for size, stride in pairs]
    return bias, [0] * (4 - len(strides)) + strides


def _padded_like(tensor: Tensor, width: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], round_up(width, 8)))


def forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    q, width = inputs.q, inputs.v.shape[-1]
    lse = q.new_empty(inputs.lse_shape, dtype=torch.float32)
    if q.numel() == 0 or inputs.k.numel() == 0:
        return q.new_zeros(inputs.out_shape), lse_without_keys(inputs, lse)
    scale = inputs.options.scale(q.shape[-1])
    ready = _Prepared(inputs, abs(scale) or 1.0)
    # The kernel takes a row's maximum before it scales, so the sign goes into q, which is exact.
    q = ready.q if scale > 0 else ready.rows(q * (-1 if scale else 0))
    out = _padded_like(inputs.q, width)
    spec = rules.choose_forward(ready.variant, ready.sizes, ready.problem)
    slices = [(ready.v, ready.batched(out))]
    if width > MAX_HEAD_DIM:
        slices = list(zip(*(t.split(MAX_HEAD_DIM, -1) for t in slices[0]), strict=True))
    for v, target in slices:
        launch(spec, q, ready.k, v, target, ready.batched(lse), ready.problem)
    return trimmed(out, width), lse


def lse_without_keys(inputs: AttentionInputs, lse: Tensor) -> Tensor:
    if inputs.sinks is None:
        return lse.fill_(-math.inf)
    lse.copy_(inputs.sinks.unsqueeze(1))
    if inputs.bounds:
        rows, ends = torch.arange(lse.shape[1], device=lse.device), inputs.bounds[0]
        lse.masked_fill_((rows < ends[0]) | (rows >= ends[-1]), -math.inf)
    return lse


def backward(inputs: AttentionInputs, saved: Saved) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and delta."""
    originals = inputs.q, inputs.k, inputs.v
    delta = saved.lse.new_empty(inputs.lse_shape)
    if inputs.q.numel() == 0 or inputs.k.numel() == 0:
        delta = delta.zero_() if saved.grad_lse is None else torch.neg(saved.grad_lse, out=delta)
        return *(tensor.new_zeros(tensor.shape) for tensor in originals), delta
    ready = _Prepared(inputs, inputs.options.scale(inputs.q.shape[-1]))
    variant, sizes, problem = ready.variant, ready.sizes, ready.problem
    deterministic = inputs.deterministic or torch.are_deterministic_algorithms_enabled()
    passes = rules.choose_backward(variant, sizes, problem, deterministic)

    grad_lse = None if saved.grad_lse is None else saved.grad_lse.contiguous()
    for_delta = (
        *map(ready.rows, (saved.grad_out, saved.out)),
        *map(ready.batched, (saved.lse.contiguous(), delta)),
        address(grad_lse),
    )
    copy = None
    if passes[0].gradients == "qkv":
        chunks = -(-sizes.queries // CHUNK_ROWS) + (sizes.sequences + 2 if ready.packed else 0)
        copy = delta.new_empty((sizes.batches, sizes.heads, chunks, CHUNK_ROWS * variant.head_dim))
        launch(specs.AttentionDelta(variant.dtype, variant.head_dim), *for_delta, copy)

    splits = rules.kv_head_splits(sizes, problem)
    grad_q = _padded_like(inputs.q, inputs.q.shape[-1])
    grad_k, grad_v = (
        tensor.new_empty((*tensor.shape[:-2], sizes.kv_heads * splits, padded.shape[3]))
        for tensor, padded in ((inputs.k, ready.k), (inputs.v, ready.v))
    )
    targets = {
        "q": ready.batched(grad_q) if copy is None else copy,
        "k": ready.batched(grad_k),
        "v": ready.batched(grad_v),
    }
    for spec in passes:
        outputs = [target if name in spec.gradients else None for name, target in targets.items()]
        launch(spec, ready.q, ready.k, ready.v, *for_delta, *outputs, problem)
    if copy is not None:
        rounding = specs.AttentionRounding(variant.dtype, variant.head_dim)
        scalars = problem.query_bounds, problem.sequences, problem.scale
        launch(rounding, copy, ready.batched(grad_q), *scalars)
    if splits > 1:
        grad_k, grad_v = (parts.unflatten(-2, (-1, splits)).sum(-2) for parts in (grad_k, grad_v))
    gradients = zip((grad_q, grad_k, grad_v), originals, strict=True)
    return *(trimmed(gradient, original.shape[-1]) for gradient, original in gradients), delta
