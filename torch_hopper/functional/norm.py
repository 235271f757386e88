"""Norms over the last dimension. The weight that is applied is `weight + weight_offset`."""

import torch
from torch import Tensor


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMSNorm. Without `eps`, it uses fp32's epsilon."""
    return torch.ops.hopper.rms_norm.default(
        input, weight, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype
    )


def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """LayerNorm."""
    return torch.ops.hopper.layer_norm.default(
        input, weight, bias, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype
    )


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, **options: object
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of `input + residual`, with its options, and that sum in the residual's dtype."""
    return torch.ops.hopper.add_rms_norm.default(input, residual, weight, **options)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of `input + residual`, with its options, and the sum in the residual's dtype."""
    return torch.ops.hopper.add_layer_norm.default(input, residual, weight, bias, **options)
