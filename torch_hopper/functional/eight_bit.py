"""8-bit products, attention and quantisation."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.hopper


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The product of two scaled 8-bit matrices. It takes the options of the op."""
    return _ops.scaled_gemm.default(a, b, scale_a, scale_b, bias, **options)


def quantize(input: Tensor, *, dtype: torch.dtype, recipe: str = "tensor") -> tuple[Tensor, Tensor]:
    """Data and scales whose product is close to `input`."""
    return _ops.quantize.default(input, dtype=dtype, recipe=recipe)


def fp8_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "row"
) -> Tensor:
    """A trainable `linear` with 8-bit products. `recipe` is "tensor", "row" or "block"."""
    return _ops.fp8_linear.default(input, weight, bias, recipe=recipe)


def scaled_fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor,
    scale_k: Tensor,
    scale_v: Tensor,
    scale_out: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention over e4m3 tensors, without a gradient. It takes the options of the op."""
    outputs = _ops.scaled_fmha.default(q, k, v, scale_q, scale_k, scale_v, scale_out, **options)
    return outputs if return_lse else outputs[0]
