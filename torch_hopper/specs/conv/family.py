"""The convolutions that are built ahead."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from ..gemm import parts as gemm_parts
from ..gemm.parts import UNGATED, Activation, Batched, Bias, Step, Store, SummingLoop
from . import group_norm, kernels, parts
from .kernels import ImplicitGemm


def _tiled(*members: Any) -> Spec:
    spec = ImplicitGemm(*members)
    return replace(spec, tile=spec.tiles[0])


def forward(dtype: str, *steps: Step) -> Spec:
    epilogue = Bias(), *steps, parts.ImageStore(dtype)
    return _tiled(parts.Im2colLoader(dtype), parts.FilterLoader(dtype), epilogue)


def _layers(dtype: str) -> Iterator[Spec]:
    yield from (forward(dtype), forward(dtype, parts.ImageAddend()))
    yield from gradients(dtype, [dtype, "float32"])


def gradients(dtype: str, out_dtypes: Iterable[str]) -> Iterator[Spec]:
    filters = parts.FilterLoader(dtype, transposed=True)
    yield _tiled(parts.Im2colLoader(dtype), filters, (parts.ImageStore(dtype),))
    loaders = parts.ImageLoader(dtype, transposed=True), parts.Im2colLoader(dtype, transposed=True)
    for out_dtype in out_dtypes:
        yield _tiled(*loaders, (Store(out_dtype),), Batched(), SummingLoop())


def _group_norm(dtype: str, activation: str) -> Iterator[Spec]:
    yield from (group_norm.Moments(dtype), group_norm.Coefficients(), group_norm.Corrections())
    for kind in (group_norm.Normalise, group_norm.GradientSums, group_norm.InputGradient):
        yield kind(dtype, activation)


def _core() -> Iterator[Spec]:
    yield from _layers("bfloat16")
    yield from (*_group_norm("bfloat16", "none"), *_group_norm("bfloat16", "silu"))


def _rest() -> Iterator[Spec]:
    yield from _layers("float16")
    for dtype, name in product(HALVES, UNGATED):
        yield forward(dtype, parts.ImagePreact(), Activation(name), parts.ImageAddend())
    for form in (*product(FLOATS, ("none", "silu")), *product(["bfloat16"], UNGATED)):
        yield from _group_norm(*form)


def _forecast(spec: Spec) -> Iterator[Spec]:
    if isinstance(spec, ImplicitGemm) and not spec.b.transposed:
        yield from gradients(spec.a.dtype, [spec.a.dtype])
    if isinstance(spec, group_norm.Normalise):
        yield from _group_norm(spec.dtype, spec.activation)


FAMILY = Family(
    [kernels, group_norm, parts, gemm_parts],
    _core,
    _rest,
    _forecast,
    borrowed=["specs/gemm/*", "kernels/gemm/**/*"],
)
