"""The kernels on quantised weights that are built ahead."""

from collections.abc import Iterator, Sequence

from ..base import HALVES, Spec
from ..family import Family
from ..gemm.compositions import dense
from ..gemm.kernels import SplitSum
from . import kernels
from .formats import FORMATS
from .kernels import Dequantize, OnWeight, QuantizedGemm

_KINDS = (*((format, False) for format in FORMATS), ("nf4", True))
"""Each format, and whether its scales are quantised too."""


def _both_ways(format: str, dtype: str, nested: bool) -> Iterator[Spec]:
    """Widening in registers, and widening first."""
    yield from (QuantizedGemm(format, dtype, nested), SplitSum(dtype))
    yield from (Dequantize(format, dtype, nested), dense(dtype, dtype))


def _core() -> Iterator[Spec]:
    for format, nested in _KINDS:
        yield from _both_ways(format, "bfloat16", nested)


def _rest() -> Iterator[Spec]:
    for format, nested in _KINDS:
        yield from (*_both_ways(format, "float16", nested), Dequantize(format, "float32"))


def _forecast(spec: Spec) -> Iterator[Spec]:
    if isinstance(spec, OnWeight) and spec.dtype in HALVES:
        yield from _both_ways(spec.format, spec.dtype, spec.nested)


def _at_other_sizes(specs: Sequence[Spec]) -> Iterator[Spec]:
    return (other for spec in specs for other in _forecast(spec))


FAMILY = Family([kernels], _core, _rest, _forecast, _at_other_sizes)
