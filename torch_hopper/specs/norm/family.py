"""The norm kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from . import gated, kernels
from .kernels import NormBackward, NormForward


def _norms(dtypes: Iterable[tuple[str, str, str]]) -> Iterator[Spec]:
    """For each dtype of the input, the output and the residual."""
    for (dtype, out_dtype, residual), centred in product(dtypes, (False, True)):
        yield NormForward(dtype, out_dtype, centred, residual)
        yield NormBackward(dtype, out_dtype, centred, residual)


def _core() -> Iterator[Spec]:
    for half in HALVES:
        yield from _norms((half, half, residual) for residual in ("none", half, "float32"))
    yield from _norms(("float32", out_dtype, "none") for out_dtype in ("float32", "bfloat16"))
    yield NormBackward("float32", "bfloat16", False, "float32")
    yield from gated.core()


def _rest() -> Iterator[Spec]:
    yield from _norms(product(FLOATS, FLOATS, ("none", *FLOATS)))
    yield from gated.rest()


def _forecast(spec: Spec) -> Iterator[Spec]:
    if isinstance(spec, NormForward):
        yield NormBackward(spec.dtype, spec.out_dtype, spec.centred, spec.residual)
    if isinstance(spec, gated.GatedNormForward):
        yield from gated.both_ways(spec.dtype, spec.activation, spec.gate_first)


FAMILY = Family([kernels, gated], _core, _rest, _forecast)
