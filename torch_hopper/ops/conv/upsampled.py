"""A convolution of an image that is first scaled up, to the nearest pixel.

Taps that meet copies of one pixel are added first. That leaves a transposed convolution of the
small image, with 4 of 9 products where a filter of 3 x 3 follows a scale of 2. After Shi et al.,
"Is the deconvolution layer the same as a convolutional layer?".
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ...reference.conv import Options
from ...runtime.autocast import Autocast
from ...runtime.checks import refuse
from ..gemm.gemm import check_addend
from . import implicit
from .conv import Convolution
from .images import new_images, pixels_of, writing


def _window_sums(weight: Tensor, scale: Sequence[int], is_padded: bool) -> Tensor:
    """Of each `scale` neighbouring taps, in reverse order."""
    taps = weight.movedim(1, -1).flip(list(range(1, 1 + len(scale))))
    if is_padded:
        taps = F.pad(taps, [0, 0, *(n - 1 for n in reversed(scale) for _ in range(2))])
    for dim, size in enumerate(scale, 1):
        taps = taps.unfold(dim, size, 1)
    sums = taps.sum(list(range(-len(scale), 0)), dtype=taps.dtype)  # or autocast would widen them
    return sums.movedim(-1, 1)


def summed_taps(weight: Tensor, scale: Sequence[int]) -> Tensor:
    """The transposed convolution's weight, with its output's channels first."""
    return _window_sums(weight, scale, is_padded=True)


def summed_taps_backward(grad: Tensor, scale: Sequence[int]) -> Tensor:
    return _window_sums(grad, scale, is_padded=False)


def adjoint_padding(taps: Sequence[int], padding: Sequence[int]) -> list[int]:
    """Of the convolution that gives the input's gradient. Its stride is the scale."""
    return [n - 1 - size for n, size in zip([*taps, *taps], padding, strict=True)]


class UpsampledConv(
    Convolution,
    schema="_upsampled_conv(Tensor input, Tensor weight, Tensor? bias=None, *, int[] scale,"
    " int[] padding) -> Tensor",
):
    autocast = Autocast(("input", "weight"), master_weight="weight")

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        scale: Sequence[int],
        padding: Sequence[int],
    ) -> None:
        rank, ones = len(scale), [1] * len(scale)
        super().__init__(source, weight, ones, padding, ones, scale)
        self.bias, self.scale, adjoint = bias, scale, adjoint_padding(self.taps, padding)
        self.adjoint = Options(scale, adjoint[:rank], adjoint[rank:], ones)
        check_addend("bias", bias, source, weight.shape[:1])
        if min(adjoint) < 0:
            refuse("padding", padding, "less than the taps")

    def flops(self) -> int:
        taps = math.prod(n + size - 1 for n, size in zip(self.taps, self.scale, strict=True))
        return 2 * self.source.numel() * self.weight.shape[0] * taps

    def allocate(self) -> Tensor:
        return new_images(self.source, self.out_shape)

    def reference(self) -> Tensor:
        out, large = self.allocate(), self.source
        for dim, size in enumerate(self.scale, 2):
            large = large.repeat_interleave(size, dim)
        return out.copy_(self.plain_result(large, self.bias, out))

    def launch(self) -> Tensor:
        if self.is_empty:
            return self.reference()
        out, weight = self.allocate(), summed_taps(self.weight, self.scale)
        with writing(pixels_of(out)) as target:
            inputs = pixels_of(self.source), pixels_of(weight), self.bias
            implicit.transposed(*inputs, implicit.axes_of(self.adjoint), target)
        return out
