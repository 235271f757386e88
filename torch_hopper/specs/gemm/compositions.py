"""The GEMMs that the ops launch, put together from their parts."""

from dataclasses import replace
from typing import Any

from . import float32, parts, sparse
from .back_to_back import SecondLayer
from .kernels import Gemm

Layout = tuple[bool, bool]
"""Whether A, and whether B, is transposed."""
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = (False, False), (False, True), (True, True)
LINEAR_LAYOUTS = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
LAYOUTS = *LINEAR_LAYOUTS, (True, False)
SCALED_LOOPS = (
    parts.MainLoop(),
    parts.PromotingLoop(),
    parts.BlockScaledLoop(),
    parts.BlockScaledLoop(per_column=True),
)


def tiled(*members: Any) -> Gemm:
    """`Gemm(*members)` with its first tile. The others are its variants."""
    spec = Gemm(*members)
    return replace(spec, tile=spec.tiles[0])


def loaders(dtype: str, layout: Layout) -> tuple[parts.Loader, parts.Loader]:
    return parts.TmaLoader(dtype, layout[0]), parts.TmaLoader(dtype, layout[1])


def dense(dtype: str, out_dtype: str, layout: Layout = FORWARD) -> Gemm:
    steps = parts.Scale(), parts.Addend(), parts.Bias(), parts.Store(out_dtype)
    return tiled(*loaders(dtype, layout), steps)


def of_pieces(layout: Layout) -> Gemm:
    """Of fp32 operands."""
    spec = dense("bfloat16", "float32", layout)
    steps = float32.Unscale(), *spec.epilogue
    return tiled(spec.a, spec.b, steps, spec.scheduler, float32.PiecesLoop())


def sparse_layer(dtype: str) -> Gemm:
    steps = sparse.RowBias(), sparse.TransposedStore(dtype)
    operands = sparse.SparseLoader(dtype), parts.TmaLoader(dtype)
    return tiled(*operands, steps, parts.Batched(), sparse.SparseLoop())


def listed(dtype: str, out_dtype: str, layout: Layout) -> Gemm:
    return tiled(*loaders(dtype, layout), (parts.Store(out_dtype),), parts.Listed())


def grouped(dtype: str, out_dtype: str, layout: Layout) -> Gemm:
    """Groups divide the rows of A as it lies in memory: M, or K if it is transposed."""
    operands, store = loaders(dtype, layout), parts.Store(out_dtype)
    if layout[0]:
        return tiled(*operands, (store,), parts.GroupedK())
    return tiled(*operands, (parts.Bias(), store), parts.GroupedM())


def activated(dtype: str, activation: str, layout: Layout = FORWARD) -> Gemm:
    a, b = loaders(dtype, layout)
    steps = parts.Bias(), parts.SavePreact(), parts.Activation(activation), parts.Store(dtype)
    return tiled(a, parts.GatedLoader(dtype) if activation in parts.GATED else b, steps)


def two_layers(dtype: str, activation: str, columns: int) -> Gemm:
    first = activated(dtype, activation)
    steps = parts.Bias(), parts.Activation(activation), SecondLayer(dtype, columns)
    return tiled(first.a, first.b, steps)


def gated(dtype: str, out_dtype: str) -> Gemm:
    """`residual + gate * (a @ b + bias)`."""
    steps = parts.Bias(), parts.SavePreact(), parts.Gate(), parts.Addend(), parts.Store(out_dtype)
    return tiled(*loaders(dtype, FORWARD), steps)


def through_activation(dtype: str, activation: str) -> Gemm:
    """The gradient of an activation's input, from that of the next layer's output."""
    return tiled(*loaders(dtype, INPUT_GRADIENT), (parts.ActivationBackward(dtype, activation),))


def scaled(
    dtypes: tuple[str, str], out_dtype: str, main_loop: parts.MainLoop, *steps: parts.Step
) -> Gemm:
    """Of 8-bit operands. `steps` follow the bias."""
    dequantize = [] if main_loop.has_scales else [parts.Dequantize()]
    epilogue = *dequantize, parts.Bias(), *steps, parts.Store(out_dtype)
    return tiled(*map(parts.TmaLoader, dtypes), epilogue, parts.Batched(), main_loop)


def scaled_with_addend(dtype: str, out_dtype: str) -> Gemm:
    spec = scaled((dtype, dtype), out_dtype, parts.BlockScaledLoop())
    return replace(spec, epilogue=(parts.Addend(), *spec.epilogue))


def scaled_grouped(dtype: str, out_dtype: str, main_loop: parts.MainLoop) -> Gemm:
    spec = scaled((dtype, dtype), out_dtype, main_loop, parts.ZeroRest())
    return tiled(spec.a, spec.b, spec.epilogue, parts.GroupedM(), main_loop)
