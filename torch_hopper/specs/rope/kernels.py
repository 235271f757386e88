"""The kernels of RoPE, the rotary position embedding.

One launch serves up to three groups of heads: a fused projection's queries, keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, Address, Long, Spec, ceil_div, runtime

THREADS = 256
VECTOR = 8
LANE_ELEMENTS = 2 * VECTOR
"""A lane holds two vectors of a head, so that both elements of each pair meet in it."""
MAX_HEAD_DIM = 32 * LANE_ELEMENTS
MAX_ROWS = 2**31 - 2**24
"""Of heads in all, with room for the last step of a loop."""


class Rows(NamedTuple):
    """[batch, position, head, dense]. Strides are in bytes."""

    address: Address = 0
    batch_stride: Long = 0
    position_stride: Long = 0
    head_stride: Long = 0


class Group(NamedTuple):
    ctas: int = 0
    """They follow the CTAs of the group before."""
    heads: int = 1
    rotary_dim: int = 0
    """How many of a head's elements rotate. They fill whole lanes."""
    source: Rows = Rows()
    out: Rows = Rows()
    weight: Address = 0
    """Of the norm, if there is one."""
    unnormalised: Rows = Rows()
    """The forward's source, where the backward goes through a norm."""


class Problem(NamedTuple):
    tokens: int = 0
    positions: int = 1
    width: int = 0
    """Of a head: whole vectors."""
    log_lanes: int = 0
    inverse_width: float = 0.0
    """Without the padding."""
    eps: float = 0.0
    weight_offset: float = 0.0
    has_float32_weights: int = 0
    has_float32_angles: int = 0
    start: int = 0
    """The first element of a head that rotates. It starts a lane."""


@dataclass(frozen=True)
class _Rope(Spec):
    family = "rope"
    choices = MappingProxyType({"dtype": FLOATS})

    dtype: str
    interleaved: bool = False
    problem: Problem = runtime(Problem())
    cos: Rows = runtime(Rows())
    sin: Rows = runtime(Rows())
    first: Group = runtime(Group())
    second: Group = runtime(Group())
    third: Group = runtime(Group())


@dataclass(frozen=True)
class Rope(_Rope):
    """Normalises, then rotates. Without a norm, the opposite rotation is the whole backward."""

    kind = "rope"
    kernel = "forward:RopeKernel"

    direction: float = runtime(1.0)


@dataclass(frozen=True)
class RopeNormBackward(_Rope):
    """Each CTA leaves a row of `sums`: its share of its group's weight's gradient."""

    kind = "rope_norm_backward"
    kernel = "backward:RopeNormBackwardKernel"

    sums: Address = runtime(0)


def log_lanes(width: int) -> int:
    return (ceil_div(width, LANE_ELEMENTS) - 1).bit_length()


def share_ctas(rows: Sequence[int], width: int, most: int) -> list[int]:
    """How many CTAs each group takes, so that all make the same number of steps."""
    steps = [ceil_div(count, THREADS >> log_lanes(width)) for count in rows]
    each = ceil_div(sum(steps), most)
    return [ceil_div(count, each) for count in steps]
