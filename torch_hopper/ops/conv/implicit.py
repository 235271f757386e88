"""Runs a convolution and its gradients as implicit GEMMs, on [batch, d, h, w, channels]."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from torch import Tensor

from ...reference.conv import Options
from ...runtime.checks import HALVES, check_sizes
from ...runtime.hardware import gpu_of
from ...runtime.launching import aligned, dtype_name, round_up
from ...specs.base import ceil_div
from ...specs.conv import parts, rules
from ...specs.conv.geometry import BOX, Pixels, Radices, Spatial, Window, cover, divisor
from ...specs.conv.kernels import ImplicitGemm
from ...specs.gemm import parts as gemm_parts
from ...specs.gemm.kernels import Gemm, Problem
from ...specs.gemm.rules import Plan
from ..gemm.launch import Operands
from ..gemm.matrices import Matrices
from .images import addressable, described, store_rows

_VECTOR = 8


class Axis(NamedTuple):
    """One dimension of a `Window`."""

    stride: int = 1
    first: int = 0
    dilation: int = 1


def axes_of(options: Options) -> list[Axis]:
    given = zip(options.stride, options.before, options.dilation, strict=True)
    axes = [Axis(stride, -before, dilation) for stride, before, dilation in given]
    return [Axis()] * (3 - len(axes)) + axes


class _Operands(Operands):
    """Of a convolution of `source` by so many `taps`, whose output has the pixels of `like`."""

    def __init__(
        self, source: Tensor, taps: Sequence[int], axes: Sequence[Axis], like: Tensor
    ) -> None:
        self.inputs, self._like, self.dtype = Matrices(), source, dtype_name(source.dtype, HALVES)
        self.scheduler, self.main_loop = gemm_parts.Batched(), gemm_parts.MainLoop()
        blocks = ceil_div(source.shape[-1], BOX)
        stride, first, dilation = (Spatial(*x) for x in zip(*reversed(axes), strict=True))
        window = Window(stride, first, dilation, Radices(*map(divisor, (blocks, *taps[:0:-1]))))
        boxes, count = cover(Pixels(*like.shape[-2::-1]), stride)
        self.compose = partial(ImplicitGemm, boxes=boxes, window=window)
        self.pixels, self.depth = count * BOX, math.prod(taps) * blocks * BOX
        check_sizes(pixels=self.pixels, K=self.depth)

    def _plan(self, spec: Gemm) -> Plan:
        return rules.choose(spec, self.problem, gpu_of(self._like.device).sms)

    def convolve(
        self, weight: Tensor, transposed: bool, steps: Sequence[gemm_parts.Step], out: Tensor
    ) -> None:
        self.a = parts.Im2colLoader(self.dtype, **described(self._like))
        self.b = parts.FilterLoader(self.dtype, transposed, **described(weight))
        self.problem = Problem(self.pixels, out.shape[-1], self.depth)
        self.run(*steps, parts.ImageStore(self.dtype, **described(out)))


def _folds(weight_shape: Sequence[int], axes: Sequence[Axis]) -> bool:
    """Whether the channels are so few that the taps along w had better share a block."""
    *_, taps, channels = weight_shape
    folded = ceil_div(taps * round_up(channels, _VECTOR), BOX)
    return axes[-1].dilation == 1 and 2 * folded <= taps and channels < BOX


def _folded(
    source: Tensor, taps: int, axes: Sequence[Axis], width: int
) -> tuple[Tensor, list[Axis]]:
    """For each of `width` outputs, the pixels under its taps as one. They overlap in memory."""
    (stride, first, _), channels = axes[-1], source.shape[-1]
    length, padded = (width - 1) * stride + taps, round_up(channels, _VECTOR)
    memory = source.new_zeros((*source.shape[:3], length, padded))
    inside = memory[..., -first : source.shape[3] - first, :channels]
    inside.copy_(source[..., : inside.shape[3], :])
    strides = *memory.stride()[:3], stride * padded, 1
    folded = memory.as_strided((*source.shape[:3], width, taps * padded), strides)
    return folded, [*axes[:-1], Axis()]


def forward(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    axes: Sequence[Axis],
    activation: str,
    out: Tensor,
    preact: Tensor | None,
) -> None:
    if _folds(weight.shape, axes):
        source, axes = _folded(source, weight.shape[3], axes, out.shape[3])
        weight = aligned(weight, round_up(weight.shape[-1], _VECTOR)).flatten(3).unsqueeze(3)
    operands = _Operands(addressable(source), weight.shape[1:4], axes, out)
    steps: list[gemm_parts.Step] = [operands.bias(bias)]
    if activation != "none":
        steps += parts.ImagePreact(**described(preact)), gemm_parts.Activation(activation)
    added = addressable(residual) if residual is not None and residual.dtype == out.dtype else None
    if added is not None or activation != "none":
        steps.append(parts.ImageAddend(beta=1.0, **described(added)))
    operands.convolve(addressable(weight), False, steps, out)
    if residual is not None and added is None:
        out += residual


class _Phase(NamedTuple):
    """Under a stride, every so many of the input's pixels meet the same few taps."""

    pixels: slice
    taps: slice
    axis: Axis
    """Of the convolution of the output's gradient that gives theirs."""


def _phases(axis: Axis, size: int, taps: int) -> Iterator[_Phase]:
    """Those that meet any tap."""
    stride, first, dilation = axis
    period = stride // math.gcd(stride, dilation)
    for tap in range(min(period, taps)):
        outputs, pixel = divmod(first + tap * dilation, stride)
        if pixel < size:
            backwards = Axis(1, -outputs, -period * dilation // stride)
            yield _Phase(slice(pixel, None, stride), slice(tap, None, period), backwards)


def _by_phase(
    source: Tensor, weight: Tensor, axes: Sequence[Axis], out: Tensor
) -> Iterator[tuple[_Operands, Tensor, Tensor]]:
    """The convolutions that make up a transposed one, each with its taps and its part of `out`."""
    source, weight = addressable(source), addressable(weight)
    phases = list(product(*map(_phases, axes, out.shape[1:4], weight.shape[1:4])))
    parts_of_out = [out[:, d.pixels, h.pixels, w.pixels] for d, h, w in phases]
    if sum(part.numel() for part in parts_of_out) < out.numel():
        out.zero_()
    for (d, h, w), part in zip(phases, parts_of_out, strict=True):
        taps = weight[:, d.taps, h.taps, w.taps]
        yield _Operands(source, taps.shape[1:4], (d.axis, h.axis, w.axis), part), taps, part


def input_gradient(grad: Tensor, weight: Tensor, axes: Sequence[Axis], out: Tensor) -> None:
    for operands, taps, part in _by_phase(grad, weight, axes, out):
        operands.convolve(taps, True, [], part)


def transposed(
    source: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[Axis], out: Tensor
) -> None:
    """`weight` has the output's channels first, and enough taps to reach each of its pixels."""
    for operands, taps, part in _by_phase(source, weight, axes, out):
        operands.convolve(taps, False, [operands.bias(bias)], part)


def parameter_gradients(
    grad: Tensor, source: Tensor, axes: Sequence[Axis], out: Tensor, of_bias: Tensor | None
) -> None:
    filters, *taps, channels = out.shape
    window = taps
    if folds := _folds(out.shape, axes):
        (source, axes), window = _folded(source, taps[2], axes, grad.shape[3]), [*taps[:2], 1]
    grad, source = addressable(grad), addressable(_without_unread(source, window, axes, grad))
    operands = _Operands(source, window, axes, grad)
    operands.a = parts.ImageLoader(operands.dtype, True, **described(grad))
    operands.b = parts.Im2colLoader(operands.dtype, True, **described(source))
    operands.problem = Problem(filters, operands.depth, operands.pixels)
    if of_bias is None:  # the sums cost next to nothing, and so one kernel serves
        of_bias = out.new_empty(filters)
    if channels % BOX == 0:
        return store_rows(operands, [], out.view(filters, -1), of_bias)
    padded = out.new_empty((filters, operands.depth))
    store_rows(operands, [], padded, of_bias)
    padded = padded.view(filters, *window, -1)[..., : source.shape[-1]]
    out.copy_(
        (padded.unflatten(-1, (taps[2], -1)).flatten(3, 4) if folds else padded)[..., :channels]
    )


def _without_unread(
    source: Tensor, taps: Sequence[int], axes: Sequence[Axis], out: Tensor
) -> Tensor:
    """A box that ends past the output would read on, and 0 times a NaN there is not 0."""
    dims = zip(out.shape[1:4], taps, axes, strict=True)
    lasts = ((size - 1) * x.stride + x.first + (count - 1) * x.dilation for size, count, x in dims)
    return source[(slice(None), *(slice(max(last + 1, 1)) for last in lasts))]
