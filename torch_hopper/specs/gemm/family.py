"""The GEMMs that are built ahead."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from ..base import FLOAT8, HALVES, INT8, Spec
from ..family import Family
from . import back_to_back, float32, kernels, parts, sparse, stacked
from .compositions import (
    FORWARD,
    INPUT_GRADIENT,
    LAYOUTS,
    LINEAR_LAYOUTS,
    SCALED_LOOPS,
    WEIGHT_GRADIENT,
    Layout,
    activated,
    dense,
    gated,
    grouped,
    listed,
    of_pieces,
    scaled,
    scaled_grouped,
    scaled_with_addend,
    sparse_layer,
    through_activation,
    tiled,
    two_layers,
)
from .kernels import ActivationGradient, Gemm, SplitSum
from .parts import GATED, UNGATED

_E4M3, _E5M2 = FLOAT8
_ACTIVATIONS = *UNGATED, *GATED


def _products(dtype: str, out_dtype: str, layouts: Iterable[Layout]) -> Iterator[Spec]:
    for layout in layouts:
        yield from (dense(dtype, out_dtype, layout), listed(dtype, out_dtype, layout))
        if layout in LINEAR_LAYOUTS:
            yield grouped(dtype, out_dtype, layout)


def _integers(a_dtype: str, b_dtype: str) -> Spec:
    return tiled(parts.TmaLoader(a_dtype), parts.TmaLoader(b_dtype), (parts.Store("int32"),))


def _activations(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    for name in names:
        forward = activated(dtype, name)
        yield from (forward, through_activation(dtype, name), ActivationGradient(dtype, name))
        if name in GATED:
            yield replace(forward, b=parts.PairedLoader(dtype))


def _with_bias_gradients(dtype: str) -> Iterator[Spec]:
    for out_dtype in (dtype, "float32"):
        spec = dense(dtype, out_dtype, WEIGHT_GRADIENT)
        yield tiled(spec.a, spec.b, spec.epilogue, spec.scheduler, parts.SummingLoop())


def _adapters(dtype: str, activations: Iterable[str]) -> Iterator[Spec]:
    """For the blocks of `optimize` under LoRA."""
    layers = (dense(dtype, dtype, layout) for layout in (FORWARD, INPUT_GRADIENT))
    for spec in (*layers, *_activations(dtype, activations)):
        if isinstance(spec, Gemm):
            yield tiled(spec.a, spec.b, (parts.LowRank(), *spec.epilogue))
    for out_dtype in (dtype, "float32"):
        yield replace(listed(dtype, out_dtype, WEIGHT_GRADIENT), scheduler=parts.ShortListed())


def _two_layers(dtype: str, names: Iterable[str]) -> Iterator[Spec]:
    for name in names:
        for columns in back_to_back.COLUMNS[name in GATED :]:
            yield two_layers(dtype, name, columns)


def _stacks(dtype: str) -> Iterator[Spec]:
    plain = dense(dtype, dtype)
    for transposed, low_rank in ((False, stacked.StackedLowRank()), (True, parts.LowRank())):
        for first in ((), (low_rank,)):
            b = stacked.StackedLoader(dtype, transposed)
            yield tiled(plain.a, b, (*first, *plain.epilogue))


def _core() -> Iterator[Spec]:
    for half in HALVES:
        yield from _products(half, half, LINEAR_LAYOUTS)
        yield grouped(half, "float32", WEIGHT_GRADIENT)
    yield from _activations("bfloat16", ("gelu", "gelu_tanh", "swiglu", "geglu"))
    yield from _adapters("bfloat16", ("swiglu", "geglu"))
    yield from _with_bias_gradients("bfloat16")
    yield from (gated("bfloat16", "bfloat16"), scaled_with_addend(_E4M3, "bfloat16"))
    yield from _stacks("bfloat16")
    yield from (scaled((_E4M3, _E4M3), "bfloat16", loop) for loop in SCALED_LOOPS)
    yield scaled((_E5M2, _E4M3), "bfloat16", parts.PromotingLoop())
    yield _integers("int8", "int8")
    yield from (float32.SplitIntoPieces(), *map(of_pieces, LINEAR_LAYOUTS))
    yield from _two_layers("bfloat16", ("gelu", "swiglu"))


def _rest() -> Iterator[Spec]:
    yield from (_integers(*pair) for pair in product(INT8, INT8))
    yield from (*map(of_pieces, LAYOUTS), sparse.Sparsify(), sparse.Densify())
    for loop, name in product(SCALED_LOOPS, UNGATED):
        yield scaled((_E4M3, _E4M3), "bfloat16", loop, parts.Activation(name))
    for half in HALVES:
        yield from _products(half, half, LAYOUTS)
        yield from _products(half, "float32", LAYOUTS)
        yield from _activations(half, _ACTIVATIONS)
        yield from _adapters(half, _ACTIVATIONS)
        yield from _with_bias_gradients(half)
        yield from (gated(half, half), gated(half, "float32"))
        yield from _stacks(half)
        yield from (sparse_layer(half), *_two_layers(half, _ACTIVATIONS))
        for layout, name in product(LAYOUTS, _ACTIVATIONS):
            if not (layout[1] and name in GATED):  # such a gate's weight is copied
                yield activated(half, name, layout)
        for loop in SCALED_LOOPS:
            yield scaled_grouped(_E4M3, half, loop)
            yield from (scaled((a, b), half, loop) for a, b in product(FLOAT8, FLOAT8))
            if loop != parts.PromotingLoop():  # integer sums are exact
                yield scaled(("int8", "int8"), half, loop)


def _forecast(spec: Spec) -> Iterator[Spec]:
    """After a layer's forward, its three GEMMs. They give 16 bits, even if split-K gave fp32."""
    if not (isinstance(spec, Gemm) and _is_layer_forward(spec)):
        return
    dtype, transposed = spec.a.dtype, spec.b.transposed
    if spec.main_loop == float32.PiecesLoop():
        yield from map(of_pieces, LINEAR_LAYOUTS)
        return
    for step in spec.epilogue:
        if isinstance(step, parts.Activation):
            yield from (through_activation(dtype, step.name), ActivationGradient(dtype, step.name))
    is_listed = isinstance(spec.scheduler, parts.Listed)
    compose = listed if is_listed else grouped if spec.scheduler.divides else dense
    for layout in ((False, transposed), (False, not transposed), WEIGHT_GRADIENT):
        yield compose(dtype, dtype, layout)


def _is_layer_forward(spec: Gemm) -> bool:
    reads_input = spec.a.dtype in HALVES and spec.a == parts.TmaLoader(spec.a.dtype)
    is_of_loss = isinstance(spec.scheduler, parts.Counted)
    is_of_muon = parts.BatchScale() in spec.epilogue
    return reads_input and isinstance(spec.output, parts.Store) and not (is_of_loss or is_of_muon)


def _unsplit(recorded: Sequence[Spec]) -> Iterator[Spec]:
    """A split-K GEMM is recorded with fp32 results, and its dtype only in the sum."""
    sums = [spec.out_dtype for spec in recorded if isinstance(spec, SplitSum)]
    for spec, dtype in product(recorded, sums):
        if not (isinstance(spec, Gemm) and spec.can_split and spec.out_dtype == "float32"):
            continue
        if spec.main_loop == float32.PiecesLoop():
            continue
        if dtype == spec.a.dtype or (dtype in HALVES and spec.a.dtype not in HALVES):
            yield spec.with_output(dtype=dtype)


_MODULES = kernels, parts, stacked, float32, sparse, back_to_back
FAMILY = Family(_MODULES, _core, _rest, _forecast, _unsplit)
