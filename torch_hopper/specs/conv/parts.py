"""The parts that turn a GEMM into a convolution. Each has an image in the place of a matrix."""

from dataclasses import dataclass
from types import MappingProxyType

from ..base import HALVES, runtime
from ..gemm import parts
from .geometry import Image


@dataclass(frozen=True)
class ImageLoader(parts.Loader):
    """A matrix of pixels by channels. Transposed, its pixels are K."""

    choices = MappingProxyType({"dtype": HALVES})

    image: Image = runtime(Image())


@dataclass(frozen=True)
class Im2colLoader(ImageLoader):
    """For each of the output's pixels, the input's channels under every tap of the window."""


@dataclass(frozen=True)
class FilterLoader(parts.Loader):
    """K runs over the taps, and over the input's channels. Transposed, over the output's."""

    choices = ImageLoader.choices

    image: Image = runtime(Image())


@dataclass(frozen=True)
class ImageAddend(parts.Addend):
    """Of the operands' dtype. With fp32 too, the tallest tiles would spill."""

    image: Image = runtime(Image())


@dataclass(frozen=True)
class ImagePreact(parts.SavePreact):
    image: Image = runtime(Image())


@dataclass(frozen=True)
class ImageStore(parts.Store):
    is_linear = False

    image: Image = runtime(Image())
