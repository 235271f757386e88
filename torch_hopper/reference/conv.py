"""Convolutions and their gradients, in at least fp32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gemm import widened


class Options(NamedTuple):
    """Each has an entry for each dimension of an image."""

    stride: Sequence[int]
    before: Sequence[int]
    """The padding."""
    after: Sequence[int]
    dilation: Sequence[int]

    def padded(self, images: Tensor, sign: int = 1) -> Tensor:
        pairs = reversed(list(zip(self.before, self.after, strict=True)))
        return F.pad(images, [sign * size for pair in pairs for size in pair])

    def of_aten(self) -> tuple:
        """For a padded input."""
        zeros = [0] * len(self.stride)
        return self.stride, zeros, self.dilation, False, zeros, 1


def conv(source: Tensor, weight: Tensor, options: Options) -> Tensor:
    padded = options.padded(widened(source))
    return torch.convolution(padded, widened(weight), None, *options.of_aten())


def _gradient(index: int, grad: Tensor, source: Tensor, weight: Tensor, options: Options) -> Tensor:
    operands = widened(grad), options.padded(widened(source)), widened(weight)
    wanted = [index == 0, index == 1, False]
    return torch.ops.aten.convolution_backward(*operands, None, *options.of_aten(), wanted)[index]


def input_gradient(grad: Tensor, source: Tensor, weight: Tensor, options: Options) -> Tensor:
    return options.padded(_gradient(0, grad, source, weight, options), sign=-1)


def weight_gradient(grad: Tensor, source: Tensor, weight: Tensor, options: Options) -> Tensor:
    return _gradient(1, grad, source, weight, options)


def per_channel(vector: Tensor, images: Tensor) -> Tensor:
    """Broadcasts against them."""
    return vector.view(*vector.shape, *[1] * (images.dim() - 2))


def channel_sums(images: Tensor) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    return images.sum([0, *range(2, images.dim())], dtype=dtype)
