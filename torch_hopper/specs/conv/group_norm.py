"""GroupNorm's kernels. Each way, one sums each channel, one combines a group's, and one applies."""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from ..base import FLOATS, Address, Spec, ceil_div, runtime
from ..gemm.kernels import Elements
from ..gemm.parts import UNGATED, Matrix

ACTIVATIONS = "none", *UNGATED
THREADS, VECTOR, LOADS = 256, 4, 8
"""In each step of a sweep, a thread loads `VECTOR` channels of `LOADS` pixels."""
COEFFICIENTS = "mean", "scale", "shift", "rstd", "mean_error"
"""Of an image's channel. The norm is `(x - mean) * scale + shift`, and the group's exact mean is
`mean + mean_error`."""
_MOST_LANES = THREADS // VECTOR
_STEPS_TO_APPLY = 2


class Sweep(NamedTuple):
    """A CTA takes one slab of an image's channels, and every `chunks`-th step of its pixels."""

    images: int = 0
    pixels: int = 0
    channels: int = 0
    """Padded to whole vectors."""
    lanes: int = 1
    """The threads that share a pixel."""
    rows: int = 1
    """The pixels that a CTA loads at once."""
    slabs: int = 1
    steps: int = 1
    chunks: int = 1


def sweeps(images: int, pixels: int, channels: int, wave: int) -> tuple[Sweep, Sweep]:
    """One `wave` of CTAs sums, as each leaves sums to combine. Short ones apply."""
    vectors = ceil_div(channels, VECTOR)
    slabs = ceil_div(vectors, _MOST_LANES)
    lanes = ceil_div(vectors, slabs)
    rows = THREADS // lanes
    steps = ceil_div(pixels, rows * LOADS)
    sweep = Sweep(images, pixels, vectors * VECTOR, lanes, rows, slabs, steps)
    in_one_wave = max(wave // (images * slabs), 1)
    chunks = ceil_div(steps, ceil_div(steps, in_one_wave)), ceil_div(steps, _STEPS_TO_APPLY)
    return sweep._replace(chunks=chunks[0]), sweep._replace(chunks=chunks[1])


@dataclass(frozen=True)
class GroupNormStep(Spec):
    is_abstract = True
    family = "conv"
    choices = MappingProxyType({"dtype": FLOATS, "activation": ACTIVATIONS})

    _: KW_ONLY
    sweep: Sweep = runtime(Sweep())
    sums: Address = runtime(0)
    """fp32, for each chunk of each image."""
    coefficients: Address = runtime(0)
    """fp32 [images, `COEFFICIENTS`, channels]."""


@dataclass(frozen=True)
class Sweeping(GroupNormStep):
    is_abstract = True
    tensors: ClassVar[int] = 1
    """That it reads."""

    dtype: str
    _: KW_ONLY
    source: Matrix = runtime(Matrix())

    @classmethod
    def ctas_per_sm(cls) -> int:
        """As many as have registers for all the loads of a step."""
        return 5 - cls.tensors


@dataclass(frozen=True)
class Combining(GroupNormStep):
    is_abstract = True

    groups: int = runtime(1)
    group_width: int = runtime(1)
    per_element: float = runtime(1.0)


@dataclass(frozen=True)
class Moments(Sweeping):
    """For each channel: a count, a pivot, and the sums of deviations and of their squares."""

    kind = "group_norm_moments"
    kernel = "group_norm.forward:MomentsKernel"


@dataclass(frozen=True)
class Coefficients(Combining):
    kind = "group_norm_coefficients"
    kernel = "group_norm.forward:CoefficientsKernel"

    weight: Elements = runtime(Elements())
    bias: Elements = runtime(Elements())
    eps: float = runtime(0.0)


@dataclass(frozen=True)
class Normalise(Sweeping):
    kind = "group_norm"
    kernel = "group_norm.forward:NormaliseKernel"

    activation: str
    out: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class GradientSums(Sweeping):
    """A chunk's share of the weight's gradient, and then of the bias's, each padded to 8."""

    kind = "group_norm_gradient_sums"
    kernel = "group_norm.backward:GradientSumsKernel"
    tensors = 2

    activation: str
    grad: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class Corrections(Combining):
    """What the input's gradient gets through the moments: `(x - mean) * slope + offset`."""

    kind = "group_norm_corrections"
    kernel = "group_norm.backward:CorrectionsKernel"

    corrections: Address = runtime(0)
    """fp32 [images, 2, channels]."""


@dataclass(frozen=True)
class InputGradient(Sweeping):
    kind = "group_norm_input_gradient"
    kernel = "group_norm.backward:InputGradientKernel"
    tensors = 2

    activation: str
    grad: Matrix = runtime(Matrix())
    corrections: Address = runtime(0)
    out: Matrix = runtime(Matrix())
