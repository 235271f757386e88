"""GEMMs of fp16 or bf16, row- or column-major, summed in fp32. `gemm` and `linear` take fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.gemm.back_to_back import fused_columns
from ..ops.gemm.fp8_mlp import fp8_mlp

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
    """`alpha * a @ b + beta * c + bias`.

    Args:
        a: [M, K] or [B, M, K]. int8 or uint8 operands give exact int32, and take nothing else.
        b: [K, N] or [B, K, N].
        bias: [N].
        c: broadcasts to the result. It is not read if `beta` is 0.
        out_dtype: that of the operands (the default), or fp32.

    Returns:
        [M, N] or [B, M, N].

    Example:
        >>> a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.gemm(a, b.T, out_dtype=torch.float32).dtype
        torch.float32
    """
    if alpha == beta == 1 and out_dtype is None:
        return _ops.gemm.default(a, b, bias, c)
    return _ops.gemm.default(a, b, bias, c, alpha=alpha, beta=beta, out_dtype=out_dtype)


def gemm_accumulate_(
    c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1.0, beta: float = 1.0
) -> None:
    """`c = alpha * a @ b + beta * c`, in place. It has no gradient.

    Args:
        c: [M, N] or [B, M, N], of the operands' dtype or fp32.
        a: as in `gemm`, and so is `b`.

    Example:
        >>> a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.gemm_accumulate_(torch.zeros(64, 64, device=device), a, b)
    """
    _ops.gemm_accumulate_.default(c, a, b, alpha=alpha, beta=beta)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear(input, weight, bias) + residual`.

    Args:
        input: [..., K].
        weight: [N, K].
        bias: [N].
        residual: [..., N].
        out_dtype: that of the operands (the default), or fp32.

    Returns:
        [..., N].

    Example:
        >>> x = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.linear(x, weight).shape
        torch.Size([2, 5, 128])
    """
    if out_dtype is None:
        return _ops.linear.default(input, weight, bias, residual)
    return _ops.linear.default(input, weight, bias, residual, out_dtype=out_dtype)


def linear_act(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str
) -> Tensor:
    """The activation of `F.linear`. Its input is stored only where a gradient will need it.

    Args:
        input: [..., K].
        weight: [N, K]. The gate of a gated activation is the first half of its rows.
        bias: [N].
        activation: "relu", "relu2", "gelu", "gelu_tanh" or "silu"; or, gated, "swiglu", "geglu"
            or "geglu_exact".

    Returns:
        [..., N], or [..., N / 2] under a gate.

    Example:
        >>> x = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.linear_act(x, weight, activation="swiglu").shape
        torch.Size([2, 5, 64])
    """
    return _linear_act(input, weight, bias, activation)[0]


def _linear_act(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    saves = _is_tracked(input, weight, bias)
    return _ops.linear_act.default(input, weight, bias, activation=activation, save_preact=saves)


def _is_tracked(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


def mlp(
    input: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    *,
    activation: str,
    fp8_recipe: str | None = None,
) -> Tensor:
    """`linear` of `linear_act`, with a faster backward that keeps no output of the activation.

    Without a gradient, a narrow one is a single kernel, and its hidden tensor never reaches memory.

    Args:
        input: [..., K].
        weight_in: [H, K], or [2 H, K] under a gate, and `bias_in` as long.
        weight_out: [N, H], and `bias_out` [N].
        activation: as in `linear_act`.
        fp8_recipe: makes both layers those of `fp8_linear`, with this recipe.

    Returns:
        [..., N].

    Example:
        >>> x = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.mlp(x, weight, weight.T, activation="gelu").shape
        torch.Size([2, 5, 64])
    """
    if fp8_recipe is not None:
        return fp8_mlp(input, weight_in, weight_out, bias_in, bias_out, activation, fp8_recipe)
    is_tracked = _is_tracked(input, weight_in, bias_in) or _is_tracked(input, weight_out, bias_out)
    if not is_tracked and fused_columns(weight_in, weight_out, activation):
        layers = weight_in, weight_out, bias_in, bias_out
        return _ops._back_to_back.default(input, *layers, activation=activation)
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
    """A GEMM for each group of R: [R, K] x [G, K, N] -> [R, N], or [K, R] x [R, N] -> [G, K, N].

    Args:
        a: [R, K] or [K, R].
        b: [G, K, N] or [R, N].
        offs: [G], int32: where each group ends in R. Rows past the last group become zeros.
        bias: [G, N], in the first form.
        out_dtype: that of the operands (the default), or fp32.

    Example:
        >>> x = torch.randn(100, 64, dtype=torch.bfloat16, device=device)
        >>> experts = torch.randn(2, 64, 32, dtype=torch.bfloat16, device=device)
        >>> offs = torch.tensor([10, 100], dtype=torch.int32, device=device)
        >>> torch_hopper.grouped_gemm(x, experts, offs).shape
        torch.Size([100, 32])
    """
    return _ops.grouped_gemm.default(a, b, offs, bias, out_dtype=out_dtype)


def gemm_list(
    a: Sequence[Tensor], b: Sequence[Tensor], *, out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """The products of unrelated pairs of matrices, in one launch.

    Args:
        a: matrices of any [M, K].
        b: as many, each [K, N].
        out_dtype: that of the operands (the default), or fp32.

    Returns:
        Each pair's [M, N].

    Example:
        >>> a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device=device)
        >>> [len(out) for out in torch_hopper.gemm_list([a, a[:8]], [b, b])]
        [64, 8]
    """
    # Without a tensor, the dispatcher could not tell the device.
    return _ops.gemm_list.default(list(a), list(b), out_dtype=out_dtype) if a or b else []
