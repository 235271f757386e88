"""The named sets of kernels that `build --set` compiles."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from . import variants
from .attention import kernels as attention
from .attention import masks, parts
from .base import FLOAT8, FLOATS, HALVES, INT8, Part, Spec
from .experts import kernels as experts
from .gemm import kernels as gemm
from .gemm import parts as gemm_parts
from .gemm.parts import GATED, UNGATED
from .loss import kernels as loss
from .muon import kernels as muon
from .norm import kernels as norm
from .quantize import kernels as quantize
from .rope import kernels as rope

SPEC_TYPES: dict[str, type[Spec]] = {
    spec_type.kind: spec_type
    for spec_type in (
        attention.AttentionForward,
        attention.AttentionBackward,
        attention.AttentionDelta,
        attention.AttentionRounding,
        attention.AttentionOverCache,
        attention.AttentionOverNarrowCache,
        attention.AttentionMerge,
        attention.ScaledAttentionForward,
        masks.BlockStates,
        masks.CellLists,
        masks.MaskBits,
        quantize.Quantize,
        quantize.QuantizeActivation,
        norm.NormForward,
        norm.NormBackward,
        norm.NormParameterGradients,
        rope.Rope,
        rope.RopeNormBackward,
        gemm.Gemm,
        gemm.FewRows,
        gemm.Thin,
        gemm.SplitSum,
        gemm.ActivationGradient,
        gemm.Activate,
        loss.OrderTokens,
        loss.MoveRows,
        loss.TokenStatistics,
        loss.TokenLosses,
        experts.SortRoutes,
        experts.CombineRoutes,
        experts.DispatchRows,
        experts.ActivateRows,
        experts.ActivateRowsBackward,
        experts.CutTiles,
        experts.TransposeTokens,
        experts.ActivateTiles,
        experts.ActivateTilesBackward,
        muon.AdvanceMomentum,
        muon.ApplyUpdate,
    )
}
PART_TYPES: dict[str, dict[str, type[Part]]] = {
    family: {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, Part)
        and not vars(value).get("is_abstract")
    }
    for family, module in (("attention", parts), ("gemm", gemm_parts))
}


def _attention(
    dtypes: Iterable[str], buckets: Iterable[tuple[int, int]], **options: Any
) -> Iterator[Spec]:
    for dtype, (head_dim, value_dim) in product(dtypes, buckets):
        yield variants.attention(attention.AttentionForward, dtype, head_dim, value_dim, **options)
        if head_dim <= attention.MAX_HEAD_DIM:
            yield variants.attention(
                attention.AttentionBackward, dtype, head_dim, value_dim, gradients="q", **options
            )


def _norms(dtypes: Iterable[tuple[str, str, str]]) -> Iterator[Spec]:
    """For each dtype of the input, the output and the residual."""
    for (dtype, out_dtype, residual), centred in product(dtypes, (False, True)):
        yield norm.NormForward(dtype, out_dtype, centred, residual)
        yield norm.NormBackward(dtype, out_dtype, centred, residual)


def _ropes(dtypes: Iterable[str]) -> Iterator[Spec]:
    for dtype, interleaved in product(dtypes, (False, True)):
        yield from (rope.Rope(dtype, interleaved), rope.RopeNormBackward(dtype, interleaved))


_LINEAR_LAYOUTS = (False, False), (False, True), (True, True)
"""Of a linear layer's output, its input's gradient and its weight's gradient."""
_LAYOUTS = *_LINEAR_LAYOUTS, (True, False)


def _gemms(dtype: str, out_dtype: str, layouts: Iterable[tuple[bool, bool]]) -> Iterator[Spec]:
    for layout in layouts:
        yield variants.gemm(dtype, dtype, out_dtype, *layout)
        yield variants.gemm(dtype, dtype, out_dtype, *layout, "list")
        if layout != (True, False):
            yield variants.gemm(dtype, dtype, out_dtype, *layout, "depth" if layout[0] else "rows")


def _activations(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    for name in names:
        yield variants.gemm(dtype, dtype, dtype, activation=name)
        yield variants.gemm(dtype, dtype, dtype, b_transposed=True, gradient_of=name)
        yield gemm.ActivationGradient(dtype, name)
        if name in GATED:
            joined = variants.gemm(dtype, dtype, dtype, activation=name)
            yield replace(joined, b=gemm_parts.PairedLoader(dtype))


def _adapters(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    """Of the blocks of `optimize` under LoRA."""
    layers = (variants.gemm(dtype, dtype, dtype, False, flag) for flag in (False, True))
    for spec in (*layers, *_activations(dtype, names)):
        if isinstance(spec, gemm.Gemm):
            yield replace(spec, epilogue=(gemm_parts.LowRank(), *spec.epilogue), tile="128x128p")
    for out_dtype in (dtype, "float32"):
        listed = variants.gemm(dtype, dtype, out_dtype, True, True, "list")
        yield replace(listed, scheduler=gemm_parts.ShortListed())


def _activations_in_other_layouts(dtype: str) -> Iterator[Spec]:
    """A gate's weight is copied where it is column-major."""
    for layout, name in product(_LAYOUTS, (*UNGATED, *GATED)):
        if not (layout[1] and name in GATED):
            yield variants.gemm(dtype, dtype, dtype, *layout, activation=name)


def _scaled(pairs: Iterable[tuple[str, str]], out_dtype: str, **options: Any) -> Iterator[Spec]:
    for pair, scaling in product(pairs, ("fast", "promoted", "blocks", "columns")):
        if pair[0] != "int8" or scaling != "promoted":
            yield variants.gemm(*pair, out_dtype, scaling=scaling, **options)


def _quantisers(dtypes: Iterable[str], out_dtypes: Iterable[str]) -> Iterator[Spec]:
    for dtype, out_dtype, has_amax in product(dtypes, out_dtypes, (False, True)):
        yield from (
            quantize.Quantize(dtype, "none"),
            quantize.Quantize(dtype, out_dtype, has_amax),
        )


def _activation_quantisers(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    """Only the gradient of the recipe "tensor" is e5m2."""
    forms = ("none", False), (FLOAT8[0], False), (FLOAT8[0], True)
    for name in names:
        yield quantize.QuantizeActivation(dtype, FLOAT8[1], True, activation=name, is_gradient=True)
        for form, is_gradient in product(forms, (False, True)):
            yield quantize.QuantizeActivation(
                dtype, *form, activation=name, is_gradient=is_gradient
            )


def with_variants(specs: Iterable[Spec]) -> list[Spec]:
    """What their calls may choose at any size. A variant has variants of its own."""
    found = dict.fromkeys(specs)
    newest = list(found)
    while newest:
        reached = dict.fromkeys(other for spec in newest for other in spec.variants())
        newest = [spec for spec in reached if spec not in found]
        found |= reached
    return list(found)


def for_all_sizes(recorded: Iterable[Spec]) -> list[Spec]:
    """What a recorded run may need at other sizes.

    A GEMM whose K was split is recorded with fp32 results, and its own dtype only in the sum.
    How a loss is divided, and so which kernels it takes, depends on its sizes.
    """
    specs = list(recorded)
    sums = [spec.out_dtype for spec in specs if isinstance(spec, gemm.SplitSum)]
    unsplit = [
        spec.with_output(dtype=dtype)
        for spec, dtype in product(specs, sums)
        if isinstance(spec, gemm.Gemm) and spec.can_split and spec.out_dtype == "float32"
        if dtype == spec.a.dtype or (dtype in HALVES and spec.a.dtype not in HALVES)
    ]
    return with_variants(
        [*specs, *unsplit, *(x for spec in specs for x in variants.same_loss(spec))]
    )


def core() -> list[Spec]:
    """What common models train with."""
    usual, capped = ((64, 64), (128, 128)), ((128, 128), (256, 256))
    of_encoders = (32, 32), (64, 64)
    return with_variants(
        [
            *_attention(HALVES, attention.HEAD_DIM_BUCKETS),
            *_attention(["bfloat16"], usual, **attention.LISTED),
            *_attention(["bfloat16"], capped, softcap=True),
            *_attention(["bfloat16"], capped, softcap=True, bias="bool"),
            *_attention(["bfloat16"], (*of_encoders, *usual), dropout=True),
            *_attention(["bfloat16"], of_encoders, dropout=True, bias="bool"),
            *_attention(["bfloat16"], usual, bias="bool", bias_per_query=True),
            *_attention(["bfloat16"], attention.HEAD_DIM_BUCKETS, bias="bool"),
            *_norms(
                (half, half, residual) for half in HALVES for residual in ("none", half, "float32")
            ),
            *_norms(("float32", out_dtype, "none") for out_dtype in ("float32", "bfloat16")),
            *_ropes(["bfloat16"]),
            norm.NormBackward("float32", "bfloat16", False, "float32"),
            *(spec for half in HALVES for spec in _gemms(half, half, _LINEAR_LAYOUTS)),
            *(variants.gemm(half, half, "float32", True, True, "depth") for half in HALVES),
            *_activations("bfloat16", ("gelu", "gelu_tanh", "swiglu", "geglu")),
            *_adapters("bfloat16", GATED),
            *(spec for half in HALVES for spec in variants.loss(half)),
            *variants.loss("bfloat16", softcap=True),
            *variants.moe("bfloat16", "swiglu"),
            *variants.moe("bfloat16", "swiglu", transposed=True, interleaved=True),
            *variants.moe_in_fp8("bfloat16", "swiglu"),
            *_scaled([(FLOAT8[0], FLOAT8[0])], "bfloat16"),
            variants.gemm("int8", "int8", "int32"),
            variants.gemm(FLOAT8[1], FLOAT8[0], "bfloat16", scaling="promoted"),
            *_quantisers(["bfloat16"], FLOAT8),
            *_quantisers(["float32"], FLOAT8[:1]),
            *_activation_quantisers("bfloat16", ["swiglu"]),
            *(attention.ScaledAttentionForward(FLOAT8[0], dim, dim) for dim in (64, 128, 256)),
        ]
    )


def _attention_options(dtype: str) -> Iterator[dict[str, Any]]:
    """Each by itself, and each beside padding."""
    changes: list[dict[str, Any]] = [{"softcap": True}, {"alibi": True}, {"dropout": True}]
    for change, bias in product(changes, ("none", "bool")):
        yield {**change, "bias": bias}
    for bias, per_query in product(("bool", dtype, "float32"), (False, True)):
        yield {"bias": bias, "bias_per_query": per_query}


def _wide_attention(dtype: str) -> Iterator[Spec]:
    """Plain, and with masks. The backward takes one for each query as an additive bias."""
    for bias, per_query in (("none", False), ("bool", False), ("bool", True), (dtype, True)):
        options: dict[str, Any] = {"bias": bias, "bias_per_query": per_query}
        yield from _attention([dtype], attention.FORWARD_BUCKETS, **options)
        if (bias, per_query) != ("bool", True):
            yield variants.attention(
                attention.AttentionBackward, dtype, *attention.WIDE_BUCKET, gradients="q", **options
            )


def everything() -> list[Spec]:
    """Adds every option, layout and dtype, but not every combination of options."""
    buckets, e4m3 = attention.HEAD_DIM_BUCKETS, FLOAT8[0]
    groups: list[Iterable[Spec]] = [
        core(),
        _attention(HALVES, attention.FORWARD_BUCKETS, **attention.LISTED),
        (
            attention.ScaledAttentionForward(e4m3, dim, dim, result=result)
            for dim, result in product((64, 128, 256), (*HALVES, e4m3))
        ),
        (attention.ScaledAttentionForward("int8", dim, dim) for dim in (64, 128, 256)),
        (attention.AttentionOverNarrowCache(h, *dims) for h, dims in product(HALVES, buckets)),
        (
            attention.AttentionOverCache(half, *dims, (parts.GroupedAlibi(),))
            for half, dims in product(HALVES, buckets)
        ),
        _norms(product(FLOATS, FLOATS, ("none", *FLOATS))),
        _ropes(FLOATS),
        _quantisers(FLOATS, (*FLOAT8, "int8")),
        (variants.gemm(a, b, "int32") for a, b in product(INT8, INT8)),
        *(_scaled([(e4m3, e4m3)], "bfloat16", activation=name) for name in UNGATED),
    ]
    for half in HALVES:
        groups += [
            *(_attention([half], buckets, **options) for options in _attention_options(half)),
            _wide_attention(half),
            [
                attention.AttentionBackward(
                    half, *dims, (parts.Bias(dtype, True, "float32"),), gradients="q"
                )
                for dims, dtype in product(buckets, (half, "float32"))
            ],
            *(_gemms(half, out_dtype, _LAYOUTS) for out_dtype in (half, "float32")),
            muon.kernels(half),
            [muon.symmetric(half, half, layout) for layout in _LAYOUTS],
            _activations(half, (*UNGATED, *GATED)),
            _activations_in_other_layouts(half),
            _adapters(half, GATED),
            _activation_quantisers(half, (*UNGATED, *GATED)),
            variants.loss(half, softcap=True),
            *(variants.moe(half, *form) for form in product((*UNGATED, *GATED), (False, True))),
            *(variants.moe(half, name, interleaved=True) for name in GATED),
            *(variants.moe_in_fp8(half, "swiglu", interleaved) for interleaved in (False, True)),
            _scaled([(e4m3, e4m3)], half, grouping="rows"),
            _scaled([*product(FLOAT8, FLOAT8), ("int8", "int8")], half),
        ]
    return with_variants(spec for group in groups for spec in group)


SETS = {"core": core, "all": everything}
