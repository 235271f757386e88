"""The kernels of a mixture of experts that are built ahead."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..base import FLOAT8, HALVES, Spec
from ..family import Family
from ..gemm import parts
from ..gemm.compositions import activated, scaled_grouped, tiled
from ..gemm.parts import GATED, UNGATED
from . import kernels


def _moe(
    dtype: str, activation: str, transposed: bool = False, interleaved: bool = False
) -> Iterator[Spec]:
    """The kernels of a layer and of its gradients, by the layout of its weights."""
    by_rows, store = parts.GroupedM(), parts.Store(dtype)
    weight, flipped = (parts.TmaLoader(dtype, flag) for flag in (transposed, not transposed))
    yield kernels.SortRoutes()
    yield from (kernels.DispatchRows(dtype, "none"), kernels.CombineRoutes(dtype))
    for rows in (parts.GatherLoader(dtype), parts.TmaLoader(dtype)):
        if not (transposed or interleaved):
            first = activated(dtype, activation)
            yield tiled(rows, first.b, first.epilogue, by_rows)
        if not interleaved:
            through = parts.RoutedActivationBackward(dtype, activation)
            yield tiled(rows, flipped, (through,), by_rows)
        yield from (tiled(rows, b, (parts.Bias(), store), by_rows) for b in (weight, flipped))
    gathered, plain = parts.GatherLoader(dtype, True), parts.TmaLoader(dtype, True)
    for pair in ((gathered, plain), (plain, gathered), (plain, plain)):
        yield tiled(*pair, (store,), parts.GroupedK())
    for kind in (kernels.ActivateRows, kernels.ActivateRowsBackward):
        yield kind(dtype, activation, interleaved)


def _moe_in_fp8(dtype: str, activation: str, interleaved: bool = False) -> Iterator[Spec]:
    """What a recipe adds to `_moe`, but for the quantisation of the weights."""
    by_blocks = scaled_grouped(FLOAT8[0], dtype, parts.BlockScaledLoop())
    yield from (kernels.DispatchRows(dtype, recipe) for recipe in ("row", "1x128"))
    yield from (scaled_grouped(FLOAT8[0], dtype, parts.PromotingLoop()), by_blocks)
    yield replace(by_blocks, epilogue=(parts.Dequantize(), *by_blocks.epilogue))
    tiles = parts.BlockedLoader(FLOAT8[0])
    yield tiled(tiles, tiles, (parts.Store(dtype),), parts.GroupedK(), parts.BlockScaledLoop())
    yield from (kernels.CutTiles(), kernels.TransposeTokens(dtype))
    for kind in (kernels.ActivateTiles, kernels.ActivateTilesBackward):
        yield kind(dtype, activation, interleaved)


def _core() -> Iterator[Spec]:
    yield from _moe("bfloat16", "swiglu")
    yield from _moe("bfloat16", "swiglu", transposed=True, interleaved=True)
    yield from _moe_in_fp8("bfloat16", "swiglu")


def _rest() -> Iterator[Spec]:
    for half, activation, transposed in product(HALVES, (*UNGATED, *GATED), (False, True)):
        yield from _moe(half, activation, transposed)
    for half, activation in product(HALVES, GATED):
        yield from _moe(half, activation, interleaved=True)
    for half, interleaved in product(HALVES, (False, True)):
        yield from _moe_in_fp8(half, "swiglu", interleaved)


def _forecast(spec: Spec) -> Iterator[Spec]:
    """A layer's first kernel tells neither its dtype nor its activation."""
    if isinstance(spec, kernels.SortRoutes):
        yield from _moe("bfloat16", "swiglu")


FAMILY = Family(
    [kernels],
    _core,
    _rest,
    _forecast,
    borrowed=[
        "specs/gemm/kernels",
        "specs/gemm/parts",
        "specs/gemm/tilings",
        "specs/quantize/kernels",
        "kernels/gemm/activations",
        "kernels/gemm/scales",
        "kernels/gemm/work",
    ],
)
