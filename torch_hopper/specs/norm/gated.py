"""The kernels of the gated RMSNorm. A *row* is one group of the last dimension."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from types import MappingProxyType
from typing import TypeVar

from ..base import FLOATS, Address, Spec, runtime
from .kernels import (
    MAX_CLUSTER,
    MAX_THREADS,
    Geometry,
    Norm,
    NormBackward,
    NormParameterGradients,
    Rows,
    Tiling,
    geometry,
)

_Gated = TypeVar("_Gated", bound="GatedNorm")
ACTIVATIONS = "silu", "sigmoid"
_ELEMENTS = 16
MAX_GROUP_WIDTH = MAX_CLUSTER * MAX_THREADS * _ELEMENTS


@dataclass(frozen=True)
class GatedNorm(Norm):
    """`problem.width` is that of a group, padded to whole vectors."""

    choices = MappingProxyType({**Norm.choices, "activation": ACTIVATIONS})

    activation: str = "silu"
    gate_first: bool = False
    gate: Rows = runtime(Rows())
    groups: int = runtime(1)

    def variants(self) -> list[Spec]:
        return [replace(self, wide=wide) for wide in (False, True)]

    def validate(self) -> None:
        super().validate()
        has_more = self.centred or self.by_element or self.residual != "none"
        self.require(self.out_dtype == self.dtype and not has_more, "a gate is its only option")


@dataclass(frozen=True)
class GatedNormForward(GatedNorm):
    kind = "gated_norm_forward"
    kernel = "gated:GatedForward"

    out: Address = runtime(0)
    rows_ahead: int = runtime(0)

    @property
    def input_dtypes(self) -> list[str]:
        return [self.dtype] * 2

    @property
    def tiling(self) -> Tiling:
        return Tiling(_ELEMENTS, 256, lanes=32 if self.wide else 8)


@dataclass(frozen=True)
class GatedNormBackward(GatedNorm, NormBackward):
    """`clusters` counts those of all groups."""

    kind = "gated_norm_backward"
    kernel = "gated:GatedBackward"

    grad_gate: Address = runtime(0)

    @property
    def staged_dtypes(self) -> list[str]:
        return [self.dtype] * 3

    @property
    def staged_tensors(self) -> tuple[Rows, ...]:
        return self.source, self.grad_out, self.gate

    @property
    def tiling(self) -> Tiling:
        return Tiling(_ELEMENTS, MAX_THREADS)

    def variants(self) -> list[Spec]:
        return [*super().variants(), NormParameterGradients()]


def plan(
    way: type[_Gated], dtype: str, activation: str, gate_first: bool, width: int
) -> tuple[_Gated, Geometry]:
    is_wide = width > MAX_THREADS * _ELEMENTS
    spec = way(dtype, dtype, wide=is_wide, activation=activation, gate_first=gate_first)
    return spec, geometry(spec.tiling, width)


def both_ways(dtype: str, activation: str, gate_first: bool) -> Iterator[Spec]:
    for way in (GatedNormForward, GatedNormBackward):
        yield way(dtype, dtype, activation=activation, gate_first=gate_first)


def core() -> Iterator[Spec]:
    for options in (("silu", False), ("silu", True), ("sigmoid", False)):
        yield from both_ways("bfloat16", *options)


def rest() -> Iterator[Spec]:
    for fields in product(FLOATS, ACTIVATIONS, (False, True)):
        yield from both_ways(*fields)
