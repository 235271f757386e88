"""Norms with a weight and a bias for each sample. A CTA's rows are all of one sample.

`problem.rows` counts one sample's.
"""

from dataclasses import KW_ONLY, dataclass

from ..base import Long, Spec, ceil_div, runtime
from .kernels import MAX_THREADS, Norm, NormBackward, NormForward, NormParameterGradients

MAX_WIDTH = 16 * MAX_THREADS
"""No row spans a cluster."""


@dataclass(frozen=True)
class ModulatedNorm(Norm):
    _: KW_ONLY
    samples: int = runtime(1)
    sample_stride: Long = runtime(0)
    """Of the weight and the bias, in bytes."""

    @property
    def has_bias(self) -> bool:
        return True

    def variants(self) -> list[Spec]:
        return [self]

    def validate(self) -> None:
        super().validate()
        self.require(not (self.wide or self.by_element), "its rows are narrow, and whole vectors")


@dataclass(frozen=True)
class ModulatedNormForward(ModulatedNorm, NormForward):
    kind = "norm_modulated_forward"
    kernel = "modulated:ModulatedForward"


@dataclass(frozen=True)
class ModulatedNormBackward(ModulatedNorm, NormBackward):
    """Its `sums` are [CTAs of a sample, 2, samples, width]."""

    kind = "norm_modulated_backward"
    kernel = "modulated:ModulatedBackward"

    def variants(self) -> list[Spec]:
        return [self, NormParameterGradients()]


def ctas_per_sample(samples: int, resident: int, most: int) -> int:
    """The fewest that fill their waves well."""
    fewest = max(resident // samples, 1)
    for count in range(fewest, min(fewest + 8, most)):
        if samples * count >= 0.85 * resident * ceil_div(samples * count, resident):
            return count
    return min(fewest, most)
