"""The named sets of kernels that `build --set` compiles."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from . import attention, gemm, norm, quantize
from .base import FLOAT8, FLOATS, HALVES, INT8, Spec

SPEC_TYPES: dict[str, type[Spec]] = {
    spec_type.kind: spec_type
    for spec_type in (
        attention.AttentionForward,
        attention.AttentionBackward,
        attention.AttentionDelta,
        attention.AttentionRounding,
        attention.AttentionOverCache,
        attention.AttentionMerge,
        attention.ScaledAttentionForward,
        quantize.Quantize,
        norm.NormForward,
        norm.NormBackward,
        norm.NormParameterGradients,
        gemm.Gemm,
        gemm.SplitSum,
        gemm.ActivationGradient,
    )
}


def _attention(
    dtypes: Iterable[str], buckets: Iterable[tuple[int, int]], **options: Any
) -> Iterator[Spec]:
    for dtype, (head_dim, value_dim) in product(dtypes, buckets):
        yield attention.AttentionForward(dtype, head_dim, value_dim, **options)
        if head_dim <= attention.MAX_HEAD_DIM:
            yield attention.AttentionBackward(dtype, head_dim, value_dim, gradients="q", **options)


def _norms(dtypes: Iterable[tuple[str, str, str]]) -> Iterator[Spec]:
    """For each dtype of the input, the output and the residual."""
    for (dtype, out_dtype, residual), centred in product(dtypes, (False, True)):
        yield norm.NormForward(dtype, out_dtype, centred, residual)
        yield norm.NormBackward(dtype, out_dtype, centred, residual)


_LINEAR_LAYOUTS = (False, False), (False, True), (True, True)
"""Of a linear layer's output, its input's gradient and its weight's gradient."""


def _products(dtype: str, out_dtype: str, layouts: Iterable[tuple[bool, bool]]) -> Iterator[Spec]:
    for layout in layouts:
        yield gemm.Gemm(dtype, dtype, out_dtype, *layout)
        yield gemm.Gemm(dtype, dtype, out_dtype, *layout, "list")
        if layout != (True, False):
            yield gemm.Gemm(dtype, dtype, out_dtype, *layout, "depth" if layout[0] else "rows")


def _activations(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    for name in names:
        yield gemm.Gemm(dtype, dtype, dtype, activation=name)
        yield gemm.Gemm(dtype, dtype, dtype, b_transposed=True, gradient_of=name)
        yield gemm.ActivationGradient(dtype, name)


def _scaled(pairs: Iterable[tuple[str, str]], out_dtype: str) -> Iterator[Spec]:
    for pair, scaling in product(pairs, ("fast", "promoted", "blocks", "columns")):
        if pair[0] != "int8" or scaling != "promoted":
            yield gemm.Gemm(*pair, out_dtype, scaling=scaling)


def _quantisers(dtypes: Iterable[str], out_dtypes: Iterable[str]) -> Iterator[Spec]:
    for dtype, out_dtype, has_peaks in product(dtypes, out_dtypes, (False, True)):
        yield from (
            quantize.Quantize(dtype, "none"),
            quantize.Quantize(dtype, out_dtype, has_peaks),
        )


def _generation(
    dtypes: Iterable[str], buckets: Iterable[tuple[int, int]], **options: Any
) -> Iterator[Spec]:
    return (
        attention.AttentionOverCache(dtype, *dims, **options)
        for dtype, dims in product(dtypes, buckets)
    )


def _closed(specs: Iterable[Spec]) -> list[Spec]:
    return list(dict.fromkeys(relative for spec in specs for relative in spec.relatives()))


def core() -> list[Spec]:
    """What common models train with."""
    usual, capped = ((64, 64), (128, 128)), ((128, 128), (256, 256))
    return _closed(
        [
            *_attention(HALVES, attention.HEAD_DIM_BUCKETS),
            *_attention(["bfloat16"], capped, softcap=True),
            *_attention(["bfloat16"], capped, softcap=True, bias="bool"),
            *_attention(["bfloat16"], usual, dropout=True),
            *_attention(["bfloat16"], usual, bias="bool", bias_per_query=True),
            *_attention(["bfloat16"], usual, bias="bool"),
            *_norms(
                (half, half, residual) for half in HALVES for residual in ("none", half, "float32")
            ),
            *_norms(("float32", out_dtype, "none") for out_dtype in ("float32", "bfloat16")),
            *(spec for half in HALVES for spec in _products(half, half, _LINEAR_LAYOUTS)),
            *(gemm.Gemm(half, half, "float32", True, True, "depth") for half in HALVES),
            *_activations("bfloat16", ("gelu", "gelu_tanh", "swiglu", "geglu")),
            *_scaled([(FLOAT8[0], FLOAT8[0])], "bfloat16"),
            gemm.Gemm("int8", "int8", "int32"),
            gemm.Gemm(FLOAT8[1], FLOAT8[0], "bfloat16", scaling="promoted"),
            *_quantisers(["bfloat16"], FLOAT8),
            *_quantisers(["float32"], FLOAT8[:1]),
            *_generation(["bfloat16"], (*usual, (256, 256))),
            *_generation(["bfloat16"], capped, softcap=True),
            *(attention.ScaledAttentionForward(FLOAT8[0], dim, dim) for dim in (64, 128, 256)),
        ]
    )


def everything() -> list[Spec]:
    """Adds each attention option by itself."""
    options: list[dict[str, Any]] = [
        {"softcap": True},
        {"alibi": True},
        {"dropout": True},
        {"bias": "bool"},
        {"bias": "bool", "bias_per_query": True},
    ]
    single = [_attention(HALVES, attention.HEAD_DIM_BUCKETS, **option) for option in options]
    wide = _attention(HALVES, attention.FORWARD_BUCKETS)
    norms = _norms(product(FLOATS, FLOATS, ("none", *FLOATS)))
    layouts, pairs = (
        [*_LINEAR_LAYOUTS, (True, False)],
        [*product(FLOAT8, FLOAT8), ("int8", "int8")],
    )
    products = [
        *(
            _products(half, out_dtype, layouts)
            for half in HALVES
            for out_dtype in (half, "float32")
        ),
        *(_activations(half, (*gemm.UNGATED, *gemm.GATED)) for half in HALVES),
        *(_scaled(pairs, half) for half in HALVES),
        (gemm.Gemm(a, b, "int32") for a, b in product(INT8, INT8)),
    ]
    single += products
    single += [
        _generation(HALVES, attention.HEAD_DIM_BUCKETS, softcap=caps) for caps in (False, True)
    ]
    single.append(_quantisers(FLOATS, (*FLOAT8, "int8")))
    return _closed([*core(), *wide, *norms, *(spec for specs in single for spec in specs)])


SETS = {"core": core, "all": everything}
