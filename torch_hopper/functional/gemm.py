"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ops = torch.ops.hopper


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c + bias`, for matrices or batches of them."""
    if alpha == beta == 1 and out_dtype is None:
        return _ops.gemm.default(a, b, bias, c)
    return _ops.gemm.default(a, b, bias, c, alpha=alpha, beta=beta, out_dtype=out_dtype)


def gemm_accumulate_(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1.0, beta: float = 1.0
) -> None:
    """`c = alpha * a @ b + beta * c`, in place."""
    _ops.gemm_accumulate_.default(c, a, b, alpha=alpha, beta=beta)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear(input, weight, bias) + residual`."""
    if out_dtype is None:
        return _ops.linear.default(input, weight, bias, residual)
    return _ops.linear.default(input, weight, bias, residual, out_dtype=out_dtype)


def linear_act(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str
) -> Tensor:
    """The activation of `F.linear`. Its input is stored only where a gradient will need it."""
    return _linear_act(input, weight, bias, activation)[0]


def _linear_act(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    tracked = (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    saves = tracked and torch.is_grad_enabled()
    return _ops.linear_act.default(input, weight, bias, activation=activation, save_preact=saves)


def mlp(
    input: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    *,
    activation: str,
) -> Tensor:
    """`linear` of `linear_act`, with a faster backward that keeps no output of the activation."""
    hidden, saved = _linear_act(input, weight_in, bias_in, activation)
    if saved is None:
        return linear(hidden, weight_out, bias_out)
    return _ops._linear_of_activation.default(
        hidden.detach(), weight_out, bias_out, saved, activation=activation
    )


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[R, K] x [G, K, N] -> [R, N], or [K, R] x [R, N] -> [G, K, N].

    `offs` ends each group in R.
    """
    return _ops.grouped_gemm.default(a, b, offs, bias, out_dtype=out_dtype)


def gemm_list(
    a: Sequence[Tensor], b: Sequence[Tensor], *, out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """The products of unrelated pairs, in one launch."""
    # Without a tensor, the dispatcher could not tell the device.
    return _ops.gemm_list.default(list(a), list(b), out_dtype=out_dtype) if a or b else []
