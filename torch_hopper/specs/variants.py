"""The compositions that the ops launch, by the flags of version 1 of kernel lists."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from .attention import parts as attention_parts
from .attention.kernels import (
    Attention,
    AttentionBackward,
    AttentionDelta,
    AttentionForward,
    AttentionOverCache,
    ScaledAttentionForward,
)
from .base import FLOAT8, Spec
from .experts import kernels as experts
from .gemm import parts
from .gemm.kernels import TILINGS, Gemm
from .loss.kernels import MoveRows, OrderTokens, TokenLosses, TokenStatistics
from .quantize.kernels import Quantize

_Attention = TypeVar("_Attention", bound=Attention)
_SCHEDULERS = {
    "none": parts.Batched(),
    "rows": parts.GroupedM(),
    "depth": parts.GroupedK(),
    "list": parts.Listed(),
}
_MAIN_LOOPS = {
    "none": parts.MainLoop(),
    "fast": parts.MainLoop(),
    "promoted": parts.PromotingLoop(),
    "blocks": parts.BlockScaledLoop(),
    "columns": parts.BlockScaledLoop(per_column=True),
}


def gemm(
    a_dtype: str,
    b_dtype: str,
    out_dtype: str,
    a_transposed: bool = False,
    b_transposed: bool = False,
    grouping: str = "none",
    activation: str = "none",
    scaling: str = "none",
    gradient_of: str = "none",
    tile: str = "128x128",
) -> Gemm:
    def epilogue() -> Iterator[parts.Step]:
        if gradient_of != "none":
            yield parts.ActivationBackward(out_dtype, gradient_of)
            return
        if scaling in ("fast", "promoted"):
            yield parts.Dequantize()
        if out_dtype != "int32" and grouping == scaling == activation == "none":
            yield from (parts.Scale(), parts.Addend())
        if out_dtype != "int32" and grouping in ("none", "rows"):
            yield parts.Bias()
        if grouping == "rows" and scaling != "none":
            yield parts.ZeroRest()
        if activation != "none":
            yield from [parts.SavePreact()] * (scaling == "none")
            yield parts.Activation(activation)
        yield parts.Store(out_dtype)

    b_loader = parts.GatedLoader if activation in parts.GATED else parts.TmaLoader
    loaders = parts.TmaLoader(a_dtype, a_transposed), b_loader(b_dtype, b_transposed)
    for name, value, known in (
        ("grouping", grouping, _SCHEDULERS),
        ("scaling", scaling, _MAIN_LOOPS),
    ):
        if value not in known:
            raise ValueError(f"{name} is {value!r}, but must be one of {list(known)}")
    spec = Gemm(*loaders, tuple(epilogue()), _SCHEDULERS[grouping], _MAIN_LOOPS[scaling])
    # A list may name a tile that the rules never choose.
    return replace(spec, tile=spec.tiles[0] if tile in TILINGS.keys() - spec.tiles else tile)


def grouping_of(spec: Gemm) -> str:
    """The nearest that `gemm` takes."""
    names = (name for name, own in _SCHEDULERS.items() if isinstance(spec.scheduler, type(own)))
    return next(names, "none")


def loss(dtype: str, softcap: bool = False) -> Iterator[Spec]:
    """All the kernels of a loss and of its gradients, in the order of their first use."""

    def counted(dimension: str, transposed: bool, *epilogue: parts.Step) -> Gemm:
        loaders = parts.TmaLoader(dtype, dimension == "k"), parts.TmaLoader(dtype, transposed)
        return _tiled(*loaders, epilogue, parts.Counted(dimension=dimension))

    logits = parts.Bias(), parts.Scale(), *[parts.Softcap()] * softcap
    yield from (OrderTokens(), MoveRows(dtype, dtype))
    yield counted("m", False, *logits, parts.Summarise(), parts.Discard(dtype))
    if dtype == "bfloat16":
        yield counted("m", False, *logits, parts.Exponentiate(), parts.Store(dtype))
        yield TokenLosses()
    for dimension, out_dtype in (("m", "float32"), ("k", "float32"), ("k", dtype)):
        yield counted(dimension, True, parts.Addend(), parts.Store(out_dtype))
    yield from (MoveRows("float32", dtype), MoveRows("float32", "float32"), TokenStatistics())
    yield counted("m", False, *logits, parts.SoftmaxGradient(), parts.Store(dtype))


def same_loss(spec: Spec) -> list[Spec]:
    """If this is a GEMM of a loss, all the kernels of that loss."""
    if not (isinstance(spec, Gemm) and isinstance(spec.scheduler, parts.Counted)):
        return []
    return list(loss(spec.a.dtype, parts.Softcap() in spec.epilogue))


def _tiled(*members: Any) -> Gemm:
    spec = Gemm(*members)
    return replace(spec, tile=spec.tiles[0])


def moe(
    dtype: str, activation: str, transposed: bool = False, interleaved: bool = False
) -> Iterator[Spec]:
    """The kernels of a mixture of experts and of its gradients, by the layout of its weights."""
    grouped, store = parts.GroupedM(), parts.Store(dtype)
    weight, flipped = (parts.TmaLoader(dtype, flag) for flag in (transposed, not transposed))
    yield from (
        experts.SortRoutes(),
        experts.DispatchRows(dtype, "none"),
        experts.CombineRoutes(dtype),
    )
    for rows in (parts.GatherLoader(dtype), parts.TmaLoader(dtype)):
        if not (transposed or interleaved):
            loader = parts.GatedLoader(dtype) if activation in parts.GATED else weight
            steps = parts.Bias(), parts.SavePreact(), parts.Activation(activation), store
            yield _tiled(rows, loader, steps, grouped)
        if not interleaved:
            through = parts.RoutedActivationBackward(dtype, activation)
            yield _tiled(rows, flipped, (through,), grouped)
        yield from (_tiled(rows, own, (parts.Bias(), store), grouped) for own in (weight, flipped))
    gathered, plain = parts.GatherLoader(dtype, True), parts.TmaLoader(dtype, True)
    for pair in ((gathered, plain), (plain, gathered), (plain, plain)):
        yield _tiled(*pair, (store,), parts.GroupedK())
    for kind in (experts.ActivateRows, experts.ActivateRowsBackward):
        yield kind(dtype, activation, interleaved)


def moe_in_fp8(dtype: str, activation: str, interleaved: bool = False) -> Iterator[Spec]:
    """What a recipe adds to `moe`, but for the quantisation of the weights."""
    for recipe, scaling in (("row", "promoted"), ("1x128", "blocks")):
        yield experts.DispatchRows(dtype, recipe)
        yield gemm(FLOAT8[0], FLOAT8[0], dtype, grouping="rows", scaling=scaling)
    by_blocks = gemm(FLOAT8[0], FLOAT8[0], dtype, grouping="rows", scaling="blocks")
    yield replace(by_blocks, epilogue=(parts.Dequantize(), *by_blocks.epilogue))
    tiles = parts.BlockedLoader(FLOAT8[0])
    yield _tiled(tiles, tiles, (parts.Store(dtype),), parts.GroupedK(), parts.BlockScaledLoop())
    yield from (experts.CutTiles(), experts.TransposeTokens(dtype))
    for kind in (experts.ActivateTiles, experts.ActivateTilesBackward):
        yield kind(dtype, activation, interleaved)


def attention(
    kind: type[_Attention],
    dtype: str,
    head_dim: int,
    value_dim: int,
    softcap: bool = False,
    alibi: bool = False,
    dropout: bool = False,
    bias: str = "none",
    bias_per_query: bool = False,
    **own_fields: Any,
) -> _Attention:
    changes = [
        *[attention_parts.Softcap()] * softcap,
        *[attention_parts.Bias(bias, bias_per_query)] * (bias != "none"),
        *[attention_parts.Alibi()] * alibi,
    ]
    dropped = attention_parts.Dropout() if dropout else None
    return kind(dtype, head_dim, value_dim, tuple(changes), dropped, **own_fields)


def from_version_1(kind: type[Spec], fields: dict[str, Any]) -> list[Spec]:
    """All that the calls which recorded this entry now need in its place."""
    if kind is Gemm:
        # Where version 1 was recorded, `fp8_linear` took fast sums.
        is_fp8_forward = fields.get("scaling") == "fast" and fields.get("b_dtype") == FLOAT8[0]
        forms = [fields, {**fields, "scaling": "promoted"}][: 1 + is_fp8_forward]
        return [gemm(**form) for form in forms]
    if kind in (AttentionForward, AttentionBackward, AttentionOverCache, ScaledAttentionForward):
        forms = [fields]
        if fields.get("head_dim") == 256 and kind is not ScaledAttentionForward:
            # Heads of up to 160 have left that kernel.
            forms.append(fields | {"head_dim": 160, "value_dim": 160})
            forms[1] |= {"gradients": "q"} if kind is AttentionBackward else {}
        return [attention(kind, **form) for form in forms]  # type: ignore[type-var]
    if kind is AttentionDelta:
        fields = {"value_dim": fields.get("head_dim"), **fields}
    if kind is Quantize:
        fields = {name.replace("has_peaks", "has_amax"): value for name, value in fields.items()}
    return [kind(**fields)]
