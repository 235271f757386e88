"""Tensors with their channels last, and how the kernels see them.

An op's tensors are [batch, channels, *sizes]. A launch has views [batch, d, h, w, channels].
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...runtime.launching import address, aligned, dtype_name, is_aligned
from ...specs.conv.geometry import Image, Pixels, Strides
from ...specs.gemm.parts import Matrix, Step, Store
from ..gemm.launch import Operands
from ..gemm.matrices import new_output, padded_width
from ..norm.launch import add_up


def _strides(shape: Sequence[int]) -> list[int]:
    _, channels, *sizes = shape
    outer = [channels * math.prod(sizes[dim:]) for dim in range(len(sizes) + 1)]
    return [outer[0], 1, *outer[1:]]


def new_images(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided(shape, _strides(shape), dtype=dtype)


def channels_last(images: Tensor) -> Tensor:
    """It copies only where it must, and has a gradient."""
    return images if images.stride(1) == 1 else images.movedim(1, -1).contiguous().movedim(-1, 1)


def pixels_of(images: Tensor) -> Tensor:
    return images.movedim(1, -1)[(slice(None), *[None] * (5 - images.dim()))]


def addressable(pixels: Tensor) -> Tensor:
    """Themselves if TMA can address them, or else a copy that it can."""
    if is_aligned(pixels):
        return pixels
    channels = pixels.shape[-1]
    return aligned(pixels, padded_width(channels, pixels.dtype))[..., :channels]


@contextmanager
def writing(pixels: Tensor) -> Iterator[Tensor]:
    """Where kernels write a new output. Rows that are no whole vectors take a padded copy."""
    *sizes, channels = pixels.shape
    if channels == padded_width(channels, pixels.dtype):
        yield pixels
    else:
        padded = new_output(pixels, sizes, channels, pixels.dtype)[..., :channels]
        yield padded
        pixels.copy_(padded)


def store_rows(
    operands: Operands, steps: Sequence[Step], out: Tensor, row_sums: Tensor | None = None
) -> None:
    """Runs a GEMM into a new contiguous matrix. `row_sums` are those of its transposed A."""
    with writing(out) as target:
        stride = padded_width(out.shape[1], out.dtype) * out.itemsize
        epilogue = *steps, Store(dtype_name(out.dtype), matrix=Matrix(address(target), stride))
        if row_sums is None:
            operands.run(*epilogue)
        else:
            add_up(operands.run_and_sum_rows(*epilogue), len(out), [row_sums, None])


def described(pixels: Tensor | None) -> dict[str, Any]:
    """The run-time fields of a part, for addressable pixels."""
    if pixels is None:
        return {}
    *extents, channels = pixels.shape
    steps = zip(extents, pixels.stride(), strict=False)
    strides = [stride * pixels.itemsize if extent > 1 else 0 for extent, stride in steps]
    image = Image(channels, Pixels(*reversed(extents)), Strides(*reversed(strides)))
    return {"matrix": Matrix(address(pixels)), "image": image}
