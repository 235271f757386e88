"""Formulas for `FlopCounterMode`. By its conventions, only products count, masked or not."""

import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._torch_internals import is_fake
from ..runtime.declarations import Op


@cache
def register() -> None:
    """Call it before a `FlopCounterMode` is created, which copies the formulas."""
    formulas: dict[tuple[str, ...], Any] = {
        ("gemm", "scaled_gemm", "symmetric_gemm"): _product,
        ("newton_schulz",): _newton_schulz,
        ("gemm_accumulate_",): lambda c, a, b, **_: _product(a, b),
        ("gemm_list",): lambda a, b, **_: sum(map(_product, a, b)),
        ("grouped_gemm", "scaled_grouped_gemm"): lambda a, b, *_, **__: 2 * a.numel() * b.shape[-1],
        (
            "linear",
            "linear_act",
            "_linear_of_activation",
            "_logit_statistics",
        ): lambda x, weight, *_, **__: 2 * x.numel() * weight.shape[0],
        ("_backward_through_activation",): lambda grad, weight, *_, **__: (
            2 * grad.numel() * weight.shape[1]
        ),
        ("fmha", "fmha_varlen", "scaled_fmha", "_scaled_fmha_varlen"): _attention,
        ("_flex_attention",): lambda *x, **_: _attention(*_heads_second(*x[:3])),
        ("_flex_attention_backward",): lambda *x, **_: _attention_backward(
            *_heads_second(x[0], *x[4:7])
        ),
        ("fmha_backward", "fmha_varlen_backward", "_fmha_backward_with_delta"): _attention_backward,
        ("_fmha_backward_with_bias",): _attention_backward,
        ("fmha_kvcache",): _cached_attention,
        ("_summed_loss", "_logit_statistics_backward"): _logits_and_gradients,
        ("_fp8_linear",): lambda x, *rest, **_: _layers(x, rest[0], *rest[6:]),
        ("_fp8_mlp",): lambda x, *rest, **_: _layers(x, *rest[:2], *rest[8:]),
        ("_fp8_linear_backward",): _fp8_gradients,
        ("_moe",): partial(_experts, 1, 1),
        ("_moe_backward",): _experts_backward,
    }
    for names, formula in formulas.items():
        ops = [getattr(torch.ops.hopper, name) for name in names]
        register_flop_formula(ops, get_raw=True)(formula)
    for call in Op.with_method("flops"):
        register_flop_formula(call.op.overloadpacket, get_raw=True)(partial(_flops, call))


def _flops(call: type, *args: Any, out_val: Any = None, **options: Any) -> int:
    return call(*args, **options).flops()


def _product(a: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    batches = math.prod(a.shape[:-2] or b.shape[:-2])
    return 2 * batches * a.shape[-2] * a.shape[-1] * b.shape[-1]


def _layers(x: Tensor, *weights: Tensor | None) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(own.numel() for own in weights if own is not None)


def _fp8_gradients(grad: Tensor, *rest: Any, out_val: tuple, **_: Any) -> int:
    of_input, of_weight = out_val
    return _layers(grad, None if of_input is None else rest[2], of_weight)


def _newton_schulz(x: Tensor, steps: int = 5, **_: Any) -> int:
    """Of the plain iteration, with both triangles."""
    short, long = sorted(x.shape[-2:])
    return 2 * steps * math.prod(x.shape[:-2]) * short**2 * (2 * long + short)


def _logits_and_gradients(x: Tensor, weight: Tensor, *rest: Any, **_: Any) -> int:
    of_input, of_weight = rest[-3:-1]
    return 2 * x.numel() * weight.shape[0] * (1 + of_input + of_weight)


def _experts(first: int, second: int, x: Tensor, *rest: Any, **_: Any) -> int:
    """So many GEMMs of each layer's size. Dropped slots count too."""
    weight_in, weight_out, indices = rest[:3]
    hidden = first * weight_in.shape[1] + second * weight_out.shape[2]
    return 2 * indices.numel() * x.shape[1] * hidden


def _experts_backward(*args: Any, **_: Any) -> int:
    of_input, of_weight_in, of_weight_out = args[-1][:3]
    return _experts(of_input + of_weight_in, 1 + of_weight_out, *args)


def _heads_second(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def _scores(q: Tensor, k: Tensor, rest: tuple) -> int:
    """How many there are. For packed sequences without values, it is an upper bound."""
    if q.dim() == 4:
        return math.prod(q.shape[:3]) * k.shape[1]
    query_ends, key_ends, *more = rest
    if _has_values(query_ends):
        return q.shape[1] * int((query_ends.diff().long() * key_ends.diff()).sum())
    has_longest = len(more) > 1 and isinstance(more[1], int | torch.SymInt)
    return q.shape[0] * q.shape[1] * (more[1] if has_longest else k.shape[0])


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * _scores(q, k, rest) * (q.shape[-1] + v.shape[-1])


def _attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any
) -> int:
    """The scores again, dQ and dK; then dP and dV."""
    return 2 * _scores(q, k, rest[2:]) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _cached_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, *rest: Any, **_: Any
) -> int:
    table = rest[1] if len(rest) > 1 else None
    slots = k.shape[1] * (q.shape[0] if table is None else table.numel())
    keys = int(lengths.sum()) if _has_values(lengths) else slots
    return 2 * keys * q.shape[1] * q.shape[2] * (q.shape[-1] + v.shape[-1])
