"""Where our convolutions are faster than cuDNN's. A weight is given by its shape."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..specs.base import ceil_div
from ..specs.conv.geometry import BOX

LEAST_OUTPUTS = 1_500_000
"""Fewer elements leave SMs idle, as only a weight's gradient has split-K."""
_LEAST_SHARE = 0.7
"""Of the blocks of channels that must be filled."""
_PIXEL_CHANNELS = 8
"""With so few, a row of taps shares a block."""


def is_patch_embedding(
    weight: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> bool:
    _, channels, *taps = weight
    return channels < BOX and list(stride) == taps and math.prod(taps) > 1 and not any(padding)


def fills_blocks(weight: Sequence[int]) -> bool:
    filters, channels, *taps = weight
    is_stem = channels <= _PIXEL_CHANNELS and taps[-1] > 2
    counted = [filters] if is_stem else [filters, channels]
    return all(size >= _LEAST_SHARE * BOX * ceil_div(size, BOX) for size in counted)


def has_channels_last(images: Tensor) -> bool:
    """Whether PyTorch takes them to have their channels last. So it may a weight of one tap."""
    return images.ndim > 3 and images.stride(1) < images.stride(-1)
