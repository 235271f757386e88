"""A convolution whose windows do not overlap is a linear layer on them."""

import math
from collections.abc import Sequence

from torch import Tensor

from ...runtime.checks import check_sizes
from ..gemm.launch import Operands
from .images import store_rows


def _windows(images: Tensor, taps: Sequence[int]) -> Tensor:
    """A view: [batch, *the output's sizes, channels, *taps]."""
    for dim, size in enumerate(taps, 2):
        images = images.unfold(dim, size, size)
    return images.movedim(1, 1 + len(taps))


def _rows(images: Tensor, taps: Sequence[int] = ()) -> Tensor:
    """One for each window, or else for each pixel."""
    view = _windows(images, taps) if taps else images.movedim(1, -1)
    depth = images.shape[1] * math.prod(taps)
    check_sizes(pixels=view.numel() // depth, K=depth)
    return view.reshape(-1, depth)


def forward(
    source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    operands = Operands(_rows(source, weight.shape[2:]), weight.flatten(1), -1, (False, False))
    steps = operands.linear_steps(bias, None if residual is None else _rows(residual))
    store_rows(operands, steps, _rows(out))


def input_gradient(grad: Tensor, weight: Tensor, out: Tensor) -> None:
    operands = Operands(_rows(grad), weight.flatten(1), transposed=(False, True))
    steps, windows = operands.linear_steps(None, None), _windows(out, weight.shape[2:])
    if weight.shape[2:].numel() == 1:
        return store_rows(operands, steps, _rows(out))
    if windows.numel() < out.numel():
        out.zero_()
    windows.copy_(operands.compute(steps, [operands.problem.m], out.dtype).view(windows.shape))


def parameter_gradients(
    grad: Tensor, source: Tensor, of_weight: Tensor, of_bias: Tensor | None
) -> None:
    operands = Operands(_rows(grad).T, _rows(source, of_weight.shape[2:]), transposed=(True, True))
    store_rows(operands, operands.linear_steps(None, None), of_weight.flatten(1), of_bias)
