"""The kernels on quantised weights that are built ahead."""

from collections.abc import Iterator
from itertools import product

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from . import kernels
from .formats import FORMATS
from .kernels import Dequantize, QuantizedGemm


def _core() -> Iterator[Spec]:
    yield from (QuantizedGemm(format, "bfloat16") for format in FORMATS)


def _rest() -> Iterator[Spec]:
    yield from (QuantizedGemm(*pair) for pair in product(FORMATS, HALVES))
    yield from (Dequantize(*pair) for pair in product(FORMATS, FLOATS))


FAMILY = Family([kernels], _core, _rest)
