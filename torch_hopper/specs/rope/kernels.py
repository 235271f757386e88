"""The kernels of RoPE, the rotary position embedding.

One launch serves up to three groups of heads: a fused projection's queries, keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, Address, Long, Spec, ceil_div, runtime

THREADS, MAX_TOKEN_THREADS = 256, 512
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
    sums: Address = 0
    """There it leaves the shares of the weight's gradient: a row for each CTA or `token_slots`."""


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
    threads: int = THREADS
    """Of a CTA. They vary only under flat norms."""


@dataclass(frozen=True)
class _Rope(Spec):
    family = "rope"
    choices = MappingProxyType({"dtype": FLOATS})

    dtype: str
    interleaved: bool = False
    has_full_tables: bool = False
    """Whether each element has an entry of its own, and not each pair."""
    is_flat: bool = False
    """Whether a norm is over all of a token's heads, and not over each."""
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
    kind = "rope_norm_backward"
    kernel = "backward:RopeNormBackwardKernel"


def log_lanes(width: int) -> int:
    return (ceil_div(width, LANE_ELEMENTS) - 1).bit_length()


def token_threads(heads: int, width: int) -> int:
    """Under a flat norm, a token takes whole warps of one CTA."""
    return 32 * ceil_div(heads << log_lanes(width), 32)


def flat_threads(heads: int, width: int) -> int:
    """Of a CTA, for the most heads of any group. Small CTAs hide each other's barriers."""
    threads = token_threads(heads, width)
    return threads * max(128 // threads, 1)


def token_slots(threads: int, heads: int, width: int) -> int:
    return threads // token_threads(heads, width)


def share_ctas(steps: Sequence[int], most: int) -> list[int]:
    """How many CTAs each group takes, so that all make the same number of steps."""
    each = ceil_div(sum(steps), most)
    return [ceil_div(count, each) for count in steps]
