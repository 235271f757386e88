"""Mixtures of experts."""

from typing import Any

import torch
from torch import Tensor

from ..ops.experts.layer import Layer
from ..ops.experts.moe import PublicMoe
from ..ops.experts.quantized import quantized_moe
from ..ops.gemm.scaled import ScaledGroupedGemm
from ..runtime.checks import refuse


def moe(
    input: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    scale_in: Tensor | None = None,
    scale_out: Tensor | None = None,
    *,
    activation: str,
    fp8_recipe: str | None = None,
    interleaved: bool = False,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_offset: float = 0.0,
    format: str | None = None,
) -> Tensor:
    """Each token's sum over its slots of `expert_weights * mlp(input)`, by the slot's expert.

    Args:
        input: [..., H].
        weight_in: [E, I, H], or [E, 2 I, H] under a gate. `bias_in` is [E, I] or [E, 2 I].
        weight_out: [E, H, I], and `bias_out` [E, H]. Either weight may be a transposed view.
        expert_indices: [..., top], int64 or int32. A slot outside [0, E) is dropped.
        expert_weights: [..., top].
        activation: as in `linear_act`.
        fp8_recipe: "row" or "block", as in `fp8_linear`. "block" is the faster one.
        interleaved: the gate is the even rows of `weight_in`, and not its first half.
        swiglu_limit, swiglu_alpha, swiglu_offset: "swiglu" is `g * sigmoid(alpha * g) * (u +
            offset)`, with g and |u| clamped to the limit. gpt-oss has 7, 1.702 and 1.
        format, scale_in, scale_out: for quantised weights, as in `dequantize`. `weight_in` and
            `weight_out` are then their data, and are frozen.

    Returns:
        [..., H].

    Example:
        >>> x = torch.randn(100, 64, dtype=torch.bfloat16, device=device)
        >>> up = torch.randn(8, 2 * 32, 64, dtype=torch.bfloat16, device=device)
        >>> down = torch.randn(8, 64, 32, dtype=torch.bfloat16, device=device)
        >>> weights, indices = torch.randn(100, 8, device=device).softmax(-1).topk(2)
        >>> torch_hopper.moe(x, up, down, indices, weights, activation="swiglu").shape
        torch.Size([100, 64])
    """
    tensors = input, weight_in, weight_out, expert_indices, expert_weights, bias_in, bias_out
    options: dict[str, Any] = {
        "activation": activation,
        "fp8_recipe": fp8_recipe,
        "interleaved": interleaved,
        "swiglu_limit": swiglu_limit,
        "swiglu_alpha": swiglu_alpha,
        "swiglu_offset": swiglu_offset,
    }
    if format is not None:
        return quantized_moe(Layer(*tensors), (scale_in, scale_out), format, **options)
    if scale_in is not None or scale_out is not None:
        refuse("format", None, "that of the weights, as they have scales")
    return PublicMoe.op(*tensors, **options)


def scaled_grouped_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    *,
    recipe_a: str = "tensor",
    recipe_b: str = "tensor",
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`scaled_gemm` for each group of rows, as in `grouped_gemm`. It has no gradient.

    Args:
        a: [R, K], e4m3, e5m2 or int8, with `scale_a` as in `scaled_gemm`.
        b: [G, K, N]; fastest if dense in K.
        scale_b: fp32, G of what `scaled_gemm` takes: [G], [G, 1, N], [G, K / 128, N] or
            [G, K / 128, N / 128].
        offs: [G], int32: where each group ends in R. Rows past the last group become zeros.
        bias: [G, N].
        recipe_a, recipe_b, out_dtype, use_fast_accum: as in `scaled_gemm`.

    Returns:
        [R, N].

    Example:
        >>> x = torch.randn(100, 64, device=device)
        >>> a, scale = torch_hopper.quantize(x, dtype=torch.float8_e4m3fn)
        >>> b = torch.randn(2, 32, 64, device=device).to(a.dtype).mT
        >>> offs = torch.tensor([10, 100], dtype=torch.int32, device=device)
        >>> torch_hopper.scaled_grouped_gemm(a, b, scale, scale.new_ones(2), offs).shape
        torch.Size([100, 32])
    """
    return ScaledGroupedGemm.op(
        a,
        b,
        scale_a,
        scale_b,
        offs,
        bias,
        recipe_a=recipe_a,
        recipe_b=recipe_b,
        out_dtype=out_dtype,
        use_fast_accum=use_fast_accum,
    )
