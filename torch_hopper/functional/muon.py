"""Symmetric products, and the Newton-Schulz iteration that is built on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.muon.newton_schulz import COEFFICIENTS
from ..runtime.checks import refuse

_ops = torch.ops.hopper


def symmetric_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c`, where the caller knows that to be symmetric.

    Of each element and its mirror image it computes one, so the result is exactly symmetric.

    Args:
        a: [N, K] or [B, N, K], fp16 or bf16.
        b: [K, N] or [B, K, N].
        c: broadcasts to the result. It is not read if `beta` is 0.
        out_dtype: that of the operands (the default), or fp32.

    Returns:
        [N, N] or [B, N, N].

    Example:
        >>> x = torch.randn(64, 256, dtype=torch.bfloat16, device=device)
        >>> gram = torch_hopper.symmetric_gemm(x, x.T)
        >>> torch.equal(gram, gram.T)
        True
    """
    return _ops.symmetric_gemm.default(a, b, c, alpha=alpha, beta=beta, out_dtype=out_dtype)


def newton_schulz(
    x: Tensor,
    *,
    coefficients: Sequence[float] | Sequence[Sequence[float]] = COEFFICIENTS,
    steps: int = 5,
    eps: float = 1e-7,
) -> Tensor:
    """Muon's orthogonalisation, which brings each matrix's singular values near 1.

    It divides by the Frobenius norm, and then repeats `X = (a + b R + c R @ R) @ X`, with
    `R = X @ X.T`. It has no gradient.

    Args:
        x: [..., rows, columns], tall or wide. On Hopper, fp32 is multiplied in 16 bits.
        coefficients: `(a, b, c)`, or one such triple for each step.
        eps: the least norm to divide by. Zeros give zeros.

    Returns:
        A tensor of the shape and dtype of `x`.

    Example:
        >>> x = torch.randn(4, 64, 256, dtype=torch.bfloat16, device=device)
        >>> values = torch.linalg.svdvals(torch_hopper.newton_schulz(x).float())
        >>> bool(values.min() > 0.6 and values.max() < 1.3)
        True
    """
    triples: Sequence = coefficients
    if not (triples and isinstance(triples[0], Sequence)):
        triples = [triples] * max(steps, 1)
    if len(triples) != max(steps, 1) or any(len(triple) != 3 for triple in triples):
        refuse("coefficients", coefficients, f"one triple, or one for each of {steps} steps")
    flat = [value for triple in triples for value in triple]
    return _ops.newton_schulz.default(x, coefficients=flat, steps=steps, eps=eps)
