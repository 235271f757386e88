"""The norm kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from . import gated, kernels, modulated
from .kernels import NormBackward, NormForward, NormThenAdd
from .modulated import ModulatedNormBackward, ModulatedNormForward


def _norms(dtypes: Iterable[tuple[str, str, str]]) -> Iterator[Spec]:
    """For each dtype of the input, the output and the residual."""
    for (dtype, out_dtype, residual), centred in product(dtypes, (False, True)):
        yield NormForward(dtype, out_dtype, centred, residual)
        yield NormBackward(dtype, out_dtype, centred, residual)


def _modulated(dtype: str, out_dtype: str, centred: bool) -> Iterator[Spec]:
    """At the start of a branch, the backward also adds the stream's gradient."""
    yield ModulatedNormForward(dtype, out_dtype, centred)
    yield from (ModulatedNormBackward(dtype, out_dtype, centred, x) for x in ("none", dtype))


def _core() -> Iterator[Spec]:
    for half in HALVES:
        yield from _norms((half, half, residual) for residual in ("none", half, "float32"))
    yield from _norms(("float32", out_dtype, "none") for out_dtype in ("float32", "bfloat16"))
    yield NormBackward("float32", "bfloat16", False, "float32")
    yield NormBackward("float32", "bfloat16", True, "float32")
    yield NormThenAdd("bfloat16", "bfloat16", False, "bfloat16")
    yield from _modulated("bfloat16", "bfloat16", True)
    yield from gated.core()


def _rest() -> Iterator[Spec]:
    yield from _norms(product(FLOATS, FLOATS, ("none", *FLOATS)))
    for dtype, out_dtype, centred in product(FLOATS, FLOATS, (False, True)):
        yield from _modulated(dtype, out_dtype, centred)
        if out_dtype in (dtype, "float32"):
            yield NormThenAdd(dtype, out_dtype, centred, out_dtype)
    yield from gated.rest()


def _forecast(spec: Spec) -> Iterator[Spec]:
    if isinstance(spec, ModulatedNormForward):
        yield from _modulated(spec.dtype, spec.out_dtype, spec.centred)
    elif isinstance(spec, NormThenAdd):
        yield NormBackward(spec.dtype, spec.out_dtype, spec.centred)
    elif isinstance(spec, NormForward):
        yield NormBackward(spec.dtype, spec.out_dtype, spec.centred, spec.residual)
    if isinstance(spec, gated.GatedNormForward):
        yield from gated.both_ways(spec.dtype, spec.activation, spec.gate_first)


FAMILY = Family([kernels, gated, modulated], _core, _rest, _forecast)
