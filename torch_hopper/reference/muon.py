"""Symmetric results and the Newton-Schulz iteration, in at least fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..specs.muon.kernels import Triple
from .gemm import widened

_LEAST_NORM = 1e-18
"""The square of its reciprocal still fits fp32, so zeros give zeros also where `eps` is 0."""


def mirrored(x: Tensor) -> Tensor:
    is_upper = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu()
    return torch.where(is_upper, x, x.mT)


def reciprocal_norms(x: Tensor, eps: float) -> Tensor:
    """Of each matrix, with the dimensions kept."""
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    norms = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True, dtype=wide)
    return norms.clamp_(min=max(eps, _LEAST_NORM)).reciprocal_()


def newton_schulz(x: Tensor, steps: Sequence[Triple], eps: float) -> Tensor:
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT, steps, eps).mT
    x = widened(x)
    x = x * reciprocal_norms(x, eps)
    for a, b, c in steps:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
