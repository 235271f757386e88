"""Rotary position embeddings."""

import torch
from torch import Tensor


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm_weight: Tensor | None = None,
    *,
    interleaved: bool = False,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """Rotates pairs of each head's elements: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    It computes in fp32, and rounds once.

    Args:
        x: [..., heads, D], fp16, bf16 or fp32. D is at most 512.
        cos, sin: [..., R / 2], broadcast over the heads and any missing leading dimension. The
            first R elements of a head rotate. They get no gradient.
        norm_weight: [D]. If given, each head is RMS-normalised first.
        interleaved: whether a pair is elements `2 i` and `2 i + 1`, and not `i` and `i + R / 2`.
        eps: of the norm; fp32's epsilon by default.
        weight_offset: is added to `norm_weight`.

    Returns:
        A contiguous tensor like `x`.

    Example:
        >>> q = torch.randn(2, 128, 8, 64, dtype=torch.bfloat16, device=device)
        >>> frequencies = 10_000 ** -(torch.arange(32, device=device) / 32)
        >>> angles = torch.arange(128, device=device)[:, None] * frequencies
        >>> torch_hopper.rope(q, angles.cos(), angles.sin()).shape
        torch.Size([2, 128, 8, 64])
    """
    if norm_weight is None and not interleaved:
        return torch.ops.hopper.rope.default(x, cos, sin)
    return torch.ops.hopper.rope.default(
        x, cos, sin, norm_weight, interleaved=interleaved, eps=eps, weight_offset=weight_offset
    )
