"""Quantised weights, in the layouts of their checkpoints."""

import torch
from torch import Tensor

from ..ops.quantized.quantized import Dequantize, QuantizedLinear


def dequantize(
    data: Tensor, scale: Tensor, *, format: str, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The weight that `data` and `scale` stand for. Each product is taken in fp32, and rounded.

    Args:
        data: uint8 [N, K/2] for "nf4" and "mxfp4", or e4m3 [N, K]. It and `scale` may have a first
            dimension of experts.
        scale: fp32 [N, K/group] for "nf4". uint8 [N, K/32] for "mxfp4", which stands for
            `2 ** (scale - 127)`. fp32 [ceil(N/128), ceil(K/128)] for "e4m3".
        format: "nf4", with the even element in the high half of a byte, as in bitsandbytes;
            "mxfp4", with it in the low half, as in gpt-oss; or "e4m3".
        out_dtype: bf16 by default; or fp16 or fp32.

    Returns:
        [N, K]. It has no gradient, as quantised weights are frozen.

    Example:
        >>> data = torch.tensor([[0xF0, 0x77]], dtype=torch.uint8, device=device)
        >>> scale = torch.tensor([[3.0]], device=device)
        >>> torch_hopper.dequantize(data, scale, format="nf4").tolist()
        [[3.0, -3.0, 0.0, 0.0]]
    """
    return Dequantize.op(data, scale, format=format, out_dtype=out_dtype)


def quantized_linear(
    input: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    format: str,
) -> Tensor:
    """`linear` on the weight that `dequantize` gives in the input's dtype.

    The weight is frozen. The backward widens it again, so no 16-bit copy is kept.

    Args:
        input: [..., K], bf16 or fp16.
        data, scale, format: as in `dequantize`.
        bias: [N].
        residual: [..., N].

    Returns:
        [..., N].

    Example:
        >>> x = torch.randn(4, 128, dtype=torch.bfloat16, device=device)
        >>> data = torch.randint(256, (32, 64), dtype=torch.uint8, device=device)
        >>> scale = torch.rand(32, 2, device=device)
        >>> torch_hopper.quantized_linear(x, data, scale, format="nf4").shape
        torch.Size([4, 32])
    """
    return QuantizedLinear.op(input, data, scale, bias, residual, format=format)
