"""The kernels of the loss that are built ahead."""

from collections.abc import Iterator, Sequence

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from ..gemm import parts
from ..gemm.compositions import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layout, loaders, tiled
from ..gemm.kernels import Gemm
from . import kernels
from .kernels import AddRows, MoveRows, OrderTokens, TokenLosses, TokenStatistics


def _loss(dtype: str, softcap: bool = False, has_metrics: bool = False) -> Iterator[Spec]:
    """All the kernels of a loss and of its gradients, in the order of their first use."""

    def counted(layout: Layout, *epilogue: parts.Step) -> Gemm:
        tokens = "k" if layout == WEIGHT_GRADIENT else "m"
        return tiled(*loaders(dtype, layout), epilogue, parts.Counted(dimension=tokens))

    logits = parts.Bias(), parts.Scale(), *[parts.Softcap()] * softcap
    yield from (OrderTokens(), MoveRows(dtype, dtype))
    yield counted(FORWARD, *logits, parts.Summarise(has_metrics), parts.Discard(dtype))
    if dtype == "bfloat16":
        yield counted(FORWARD, *logits, parts.Exponentiate(has_metrics), parts.Store(dtype))
        yield TokenLosses(has_metrics=has_metrics)
    yield counted(INPUT_GRADIENT, parts.Addend(), parts.Store("float32"))
    for out_dtype in ("float32", dtype):
        yield counted(WEIGHT_GRADIENT, parts.Addend(), parts.Store(out_dtype))
    yield from (MoveRows("float32", dtype), MoveRows("float32", "float32"))
    yield TokenStatistics(has_metrics=has_metrics)
    yield counted(FORWARD, *logits, parts.SoftmaxGradient(), parts.Store(dtype))


def _core() -> Iterator[Spec]:
    for has_metrics in (False, True):
        for half in HALVES:
            yield from _loss(half, has_metrics=has_metrics)
    yield from _loss("bfloat16", softcap=True)
    yield from map(AddRows, FLOATS)


def _rest() -> Iterator[Spec]:
    yield from _loss("float16", softcap=True)
    for half in HALVES:
        yield from _loss(half, softcap=True, has_metrics=True)


def _same_losses(specs: Sequence[Spec]) -> Iterator[Spec]:
    """Sizes decide how a loss is divided, and so which of its kernels it takes."""
    for spec in specs:
        if isinstance(spec, Gemm) and isinstance(spec.scheduler, parts.Counted):
            has_metrics = any(getattr(step, "has_metrics", False) for step in spec.epilogue)
            yield from _loss(spec.a.dtype, parts.Softcap() in spec.epilogue, has_metrics)


def _with_tables(specs: Sequence[Spec]) -> Iterator[Spec]:
    """They also decide whether a model with that loss adds its embedding's rows itself."""
    if losses := list(_same_losses(specs)):
        yield from (*losses, *map(AddRows, FLOATS))


def _forecast(spec: Spec) -> Iterator[Spec]:
    """The first kernel of a loss does not tell its dtype."""
    return _loss("bfloat16") if isinstance(spec, OrderTokens) else _same_losses([spec])


FAMILY = Family(
    [kernels],
    _core,
    _rest,
    _forecast,
    _with_tables,
    borrowed=["specs/gemm/parts", "specs/gemm/tilings", "kernels/gemm/logits"],
)
