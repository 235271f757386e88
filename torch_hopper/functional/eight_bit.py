"""8-bit GEMMs, attention and quantisation."""

from typing import Any

import torch
from torch import Tensor

from .attention import mask_options

_ops = torch.ops.hopper


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    recipe_a: str = "tensor",
    recipe_b: str = "tensor",
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`activation((scale_a * a) @ (scale_b * b) + bias)`. It has no gradient.

    Args:
        a: [M, K], e4m3, e5m2 or int8; fastest if row-major.
        b: [K, N]; fastest if column-major.
        scale_a: fp32. By `recipe_a`: a scalar ("tensor"), [M, 1] ("row") or [M, K / 128] ("1x128").
        scale_b: fp32. By `recipe_b`: a scalar, [1, N], [K / 128, N], or, for "128x128",
            [K / 128, N / 128].
        bias: [N].
        activation: "none", or an ungated one of `linear_act`.
        out_dtype: bf16 (the default), fp16 or fp32.
        use_fast_accum: sums fp8 in about 14 bits, which is faster, but drifts over a long K.

    Returns:
        [M, N].

    Example:
        >>> a, scale = torch_hopper.quantize(torch.randn(32, 64, device=device), dtype=torch.int8)
        >>> torch_hopper.scaled_gemm(a, a.T, scale, scale).shape
        torch.Size([32, 32])
    """
    options: dict[str, Any] = {"out_dtype": out_dtype, "use_fast_accum": use_fast_accum}
    if (recipe_a, recipe_b, activation) != ("tensor", "tensor", "none"):
        options.update(recipe_a=recipe_a, recipe_b=recipe_b, activation=activation)
    return _ops.scaled_gemm.default(a, b, scale_a, scale_b, bias, **options)


def quantize(input: Tensor, *, dtype: torch.dtype, recipe: str = "tensor") -> tuple[Tensor, Tensor]:
    """8-bit data and fp32 scales whose product is close to `input`.

    Args:
        input: [..., K], fp16, bf16 or fp32. "128x128" takes a matrix.
        dtype: e4m3, e5m2 or int8.
        recipe: what shares a scale: "tensor", "row", "1x128" or "128x128".

    Returns:
        The data, shaped as `input`, and the scales, shaped as `scaled_gemm` takes `scale_a`.

    Example:
        >>> x = torch.randn(32, 256, device=device)
        >>> torch_hopper.quantize(x, dtype=torch.float8_e4m3fn, recipe="1x128")[1].shape
        torch.Size([32, 2])
    """
    return _ops.quantize.default(input, dtype=dtype, recipe=recipe)


def fp8_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str = "row",
    use_fast_accum: bool | None = None,
) -> Tensor:
    """A trainable `linear` whose three GEMMs run in fp8.

    Args:
        input: [..., K], fp16 or bf16.
        weight: [N, K]; it may be fp32.
        bias: [N].
        recipe: what shares a scale: "tensor", "row", "block" or "tile".
        use_fast_accum: True sums the forward in about 14 bits, which is faster, but drifts where
            many terms share a sign. None lets the op choose sums that stay within 2%.

    Returns:
        [..., N], in the dtype of `input`.

    Example:
        >>> x, weight = torch.randn(2, 32, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.fp8_linear(x, weight).shape
        torch.Size([32, 32])
    """
    return _ops.fp8_linear.default(
        input, weight, bias, recipe=recipe, use_fast_accum=use_fast_accum
    )


def scaled_fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor,
    scale_k: Tensor,
    scale_v: Tensor,
    scale_out: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "bottom_right",
    softcap: float = 0.0,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """`fmha` over e4m3 or int8 tensors. It has no gradient.

    Args:
        q: [B, Sq, Hq, D], e4m3 or int8, with `k` and `v` as in `fmha`.
        scale_q: fp32, a scalar or [B, Hkv], which multiplies `q`; likewise `scale_k`, `scale_v`.
        scale_out: the same, by which the output is divided.
        out_dtype: bf16 (the default), fp16 or e4m3.

    The others, and the results, are those of `fmha`.

    Example:
        >>> q = torch.randn(2, 128, 8, 64, device=device).to(torch.float8_e4m3fn)
        >>> one = torch.ones((), device=device)
        >>> torch_hopper.scaled_fmha(q, q, q, one, one, one, causal=True).dtype
        torch.bfloat16
    """
    options = mask_options(softmax_scale, causal, window_size, align, softcap)
    options["out_dtype"] = out_dtype
    outputs = _ops.scaled_fmha.default(q, k, v, scale_q, scale_k, scale_v, scale_out, **options)
    return outputs if return_lse else outputs[0]
