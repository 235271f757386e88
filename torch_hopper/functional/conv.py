"""Convolution and GroupNorm, on images with their channels last."""

from collections.abc import Sequence

from torch import Tensor

from ..ops.conv import conv as conv_ops
from ..ops.conv.group_norm import GroupNorm


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: str = "none",
) -> Tensor:
    """`activation(convolution + bias) + residual`, as by `F.conv1d`, `F.conv2d` or `F.conv3d`.

    It sums in fp32, and rounds once. Tensors that have their channels last are not copied.

    Args:
        input: [batch, in_channels, *sizes], fp16 or bf16, with 1 to 3 sizes. The batch is optional.
        weight: [out_channels, in_channels, *taps], of the same dtype.
        bias: [out_channels].
        residual: of the result's shape.
        stride, dilation: one integer, or one for each size.
        padding: likewise, or "valid" or "same". It is zeros.
        activation: "none", "relu", "relu2", "gelu", "gelu_tanh" or "silu".

    Returns:
        [batch, out_channels, *sizes], with its channels last in memory.

    Example:
        >>> x = torch.randn(2, 64, 32, 32, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(128, 64, 3, 3, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.conv(x, weight, stride=2, padding=1).shape
        torch.Size([2, 128, 16, 16])
    """
    return conv_ops.conv(
        input,
        weight,
        bias,
        residual,
        stride=stride,
        padding=padding,
        dilation=dilation,
        activation=activation,
    )


def group_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    activation: str = "none",
) -> Tensor:
    """`activation(F.group_norm(input, groups, weight, bias, eps))`.

    It computes in fp32, and rounds once. An input that has its channels last is not copied.

    Args:
        input: [batch, channels, *sizes], fp16, bf16 or fp32.
        weight, bias: [channels], in any of those dtypes.
        groups: divides the channels.
        activation: as for `conv`.

    Returns:
        A tensor like `input`, with its channels last in memory.

    Example:
        >>> x = torch.randn(2, 64, 32, 32, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.group_norm(x, groups=32, activation="silu").stride()
        (65536, 1, 2048, 64)
    """
    return GroupNorm.op(input, weight, bias, groups=groups, eps=eps, activation=activation)[0]
