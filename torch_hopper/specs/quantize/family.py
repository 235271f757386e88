"""The quantisation kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOAT8, FLOATS, HALVES, Spec
from ..family import Family
from ..gemm import parts as gemm_parts
from ..gemm.parts import GATED, UNGATED, Bias, BlockScaledLoop, GatedLoader, TmaLoader
from . import gemms, kernels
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
        yield from _quantising_gemms(dtype, name)


def _quantising_gemms(dtype: str, name: str) -> Iterator[Spec]:
    forward = GatedLoader(_E4M3), (Bias(), gemms.QuantizedActivation(dtype, name))
    backward = TmaLoader(_E4M3), (gemms.QuantizedActivationBackward(dtype, name),)
    for b, steps in (forward, backward):
        spec = gemms.QuantizingGemm(TmaLoader(_E4M3), b, steps, main_loop=BlockScaledLoop())
        yield from spec.variants()


def _core() -> Iterator[Spec]:
    yield from _quantisers(["bfloat16"], FLOAT8)
    yield from _quantisers(["float32"], [_E4M3])
    yield from _activation_quantisers("bfloat16", "swiglu")


def _rest() -> Iterator[Spec]:
    yield from _quantisers(FLOATS, (*FLOAT8, "int8"))
    for half, name in product(HALVES, (*UNGATED, *GATED)):
        yield from _activation_quantisers(half, name)


FAMILY = Family(
    [kernels, gemms, gemm_parts],
    _core,
    _rest,
    borrowed=["specs/gemm/*", "kernels/gemm/**/*"],
)
