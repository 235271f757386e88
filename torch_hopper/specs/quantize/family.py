"""The quantisation kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOAT8, FLOATS, HALVES, Spec
from ..family import Family
from ..gemm.parts import GATED, UNGATED
from . import kernels
from .kernels import Quantize, QuantizeActivation

_E4M3, _E5M2 = FLOAT8


def _quantisers(dtypes: Iterable[str], out_dtypes: Iterable[str]) -> Iterator[Spec]:
    for dtype, out_dtype, has_amax in product(dtypes, out_dtypes, (False, True)):
        yield from (Quantize(dtype, "none"), Quantize(dtype, out_dtype, has_amax))


def _activation_quantisers(dtype: str, name: str) -> Iterator[Spec]:
    """Only the gradient of the recipe "tensor" is e5m2."""
    yield QuantizeActivation(dtype, _E5M2, True, activation=name, is_gradient=True)
    forms = ("none", False), (_E4M3, False), (_E4M3, True)
    for form, is_gradient in product(forms, (False, True)):
        yield QuantizeActivation(dtype, *form, activation=name, is_gradient=is_gradient)
    if name in GATED:
        yield QuantizeActivation(
            dtype, _E4M3, activation=name, is_gradient=True, takes_both_halves=True
        )


def _core() -> Iterator[Spec]:
    yield from _quantisers(["bfloat16"], FLOAT8)
    yield from _quantisers(["float32"], [_E4M3])
    yield from _activation_quantisers("bfloat16", "swiglu")


def _rest() -> Iterator[Spec]:
    yield from _quantisers(FLOATS, (*FLOAT8, "int8"))
    for half, name in product(HALVES, (*UNGATED, *GATED)):
        yield from _activation_quantisers(half, name)


FAMILY = Family(
    [kernels],
    _core,
    _rest,
    borrowed=["specs/gemm/parts", "specs/gemm/tilings", "kernels/gemm/activations"],
)
