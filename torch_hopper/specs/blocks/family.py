"""The blocks' passes that are built ahead."""

from collections.abc import Iterator
from functools import partial

from ..base import Spec
from ..family import Family
from . import kernels


def _passes(dtype: str) -> Iterator[Spec]:
    yield from (kernels.Join(source_dtype, dtype) for source_dtype in (dtype, "float32"))
    yield from (kernels.SpreadDropped(dtype), kernels.SumDropped(dtype))
    for stream_dtype in (dtype, "float32"):
        yield kernels.GatedSum(dtype, stream_dtype)
        yield kernels.GatedSumBackward(dtype, stream_dtype)


def _forecast(spec: Spec) -> list[Spec]:
    if isinstance(spec, kernels.GatedSum):
        return [kernels.GatedSumBackward(spec.dtype, spec.stream_dtype)]
    return [kernels.SumDropped(spec.dtype)] if isinstance(spec, kernels.SpreadDropped) else []


FAMILY = Family(
    [kernels],
    partial(_passes, "bfloat16"),
    partial(_passes, "float16"),
    _forecast,
    borrowed=["specs/norm/kernels"],
)
