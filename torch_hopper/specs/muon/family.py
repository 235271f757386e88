"""The kernels of Muon and of `newton_schulz` that are built ahead."""

from collections.abc import Iterator
from itertools import product

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from ..gemm import parts
from ..gemm.compositions import (
    FORWARD,
    INPUT_GRADIENT,
    LAYOUTS,
    WEIGHT_GRADIENT,
    Layout,
    loaders,
    tiled,
)
from . import kernels

_FIRST_STEPS = parts.Scale(), parts.Addend(), parts.BatchScale()


def symmetric(dtype: str, out_dtype: str, layout: Layout = FORWARD) -> Spec:
    steps = *_FIRST_STEPS, parts.ShiftDiagonal(), parts.MirroredStore(out_dtype)
    return tiled(*loaders(dtype, layout), steps, parts.Triangular())


def _rest() -> Iterator[Spec]:
    for kind, dtype in product((kernels.AdvanceMomentum, kernels.ApplyUpdate), FLOATS):
        yield kind(dtype)
    yield from (symmetric(half, half, layout) for half, layout in product(HALVES, LAYOUTS))
    for dtype, out_dtype in product(HALVES, HALVES):
        yield from (symmetric(dtype, out_dtype, layout) for layout in (FORWARD, WEIGHT_GRADIENT))
        for layout in (FORWARD, INPUT_GRADIENT):
            yield tiled(*loaders(dtype, layout), (*_FIRST_STEPS, parts.Store(out_dtype)))


FAMILY = Family([kernels], rest=_rest)
