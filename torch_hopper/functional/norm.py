"""Norms over the last dimension. The weight that is applied is `weight + weight_offset`."""

import torch
from torch import Tensor

_ops = torch.ops.hopper


def _needed_options(
    default_eps: float | None, eps: float | None, offset: float, out_dtype: torch.dtype | None
) -> dict[str, object]:
    if offset == 0 and out_dtype is None:
        return {} if eps == default_eps else {"eps": eps}
    return {"eps": eps, "weight_offset": offset, "out_dtype": out_dtype}


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """RMSNorm. Without `eps`, it uses fp32's epsilon."""
    options = _needed_options(None, eps, weight_offset, out_dtype)
    return _ops.rms_norm.default(input, weight, **options)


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
    options = _needed_options(1e-5, eps, weight_offset, out_dtype)
    return _ops.layer_norm.default(input, weight, bias, **options)


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, **options: object
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of `input + residual`, with its options, and that sum in the residual's dtype."""
    return _ops.add_rms_norm.default(input, residual, weight, **options)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of `input + residual`, with its options, and the sum in the residual's dtype."""
    return _ops.add_layer_norm.default(input, residual, weight, bias, **options)
