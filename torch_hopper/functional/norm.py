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
    """RMSNorm of the last dimension, computed in fp32.

    Args:
        input: [..., W], fp16, bf16 or fp32. W is at most 262,144.
        weight: [W].
        eps: fp32's epsilon by default.
        weight_offset: is added to `weight`. 1 gives Gemma's `1 + w`.
        out_dtype: that of `input` by default.

    Returns:
        [..., W].

    Example:
        >>> x = torch.randn(8, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.rms_norm(x, torch.ones(64, device=device), eps=1e-6).dtype
        torch.bfloat16
    """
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
    """LayerNorm of the last dimension, computed in fp32.

    Args:
        input: [..., W].
        bias: [W].

    The others, and the result, are those of `rms_norm`.

    Example:
        >>> x = torch.randn(8, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.layer_norm(x, out_dtype=torch.float32).dtype
        torch.float32
    """
    options = _needed_options(1e-5, eps, weight_offset, out_dtype)
    return _ops.layer_norm.default(input, weight, bias, **options)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of `input + residual`.

    Args:
        input: [..., W].
        residual: [..., W]; it may be fp32 beside a 16-bit input.

    The others are those of `rms_norm`.

    Returns:
        The norm, and the sum in the dtype of `residual`.

    Example:
        >>> x = torch.randn(8, 64, dtype=torch.bfloat16, device=device)
        >>> out, residual = torch_hopper.add_rms_norm(x, x.float())
        >>> out.dtype, residual.dtype
        (torch.bfloat16, torch.float32)
    """
    options = _needed_options(None, eps, weight_offset, out_dtype)
    return _ops.add_rms_norm.default(input, residual, weight, **options)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of `input + residual`.

    Args:
        input: [..., W].
        residual: [..., W]; it may be fp32 beside a 16-bit input.

    The others are those of `layer_norm`.

    Returns:
        The norm, and the sum in the dtype of `residual`.

    Example:
        >>> x = torch.randn(8, 64, dtype=torch.bfloat16, device=device)
        >>> out, residual = torch_hopper.add_layer_norm(x, x.float())
        >>> out.dtype, residual.dtype
        (torch.bfloat16, torch.float32)
    """
    options = _needed_options(1e-5, eps, weight_offset, out_dtype)
    return _ops.add_layer_norm.default(input, residual, weight, bias, **options)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
) -> Tensor:
    """`rms(x) * weight * act(gate)`, computed in fp32.

    Args:
        x: [..., W], fp16, bf16 or fp32.
        gate: [..., W]. In another dtype than `x`, both are copied to fp32.
        weight: [W].
        activation: "silu" or "sigmoid".
        gate_first: gives `rms(x * act(gate)) * weight`, as in Mamba-2.
        groups: equal parts of the last dimension, each with its own norm.

    Returns:
        A contiguous tensor like `x`.

    Example:
        >>> x, gate = torch.randn(8, 128, dtype=torch.bfloat16, device=device).chunk(2, -1)
        >>> torch_hopper.gated_rms_norm(x, gate, torch.ones(64, device=device), groups=2).shape
        torch.Size([8, 64])
    """
    return _ops.gated_rms_norm.default(
        x, gate, weight, eps=eps, activation=activation, gate_first=gate_first, groups=groups
    )
