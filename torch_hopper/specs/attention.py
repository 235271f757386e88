"""Attention kernels: their variants, tilings and run-time arguments."""

from dataclasses import dataclass
from typing import NamedTuple

from .base import Long, Spec

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**29
"""Keeps sums of positions and windows within 32 bits. As a window, it means no limit."""
HEAD_DIM_BUCKETS = ((32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
CHUNK_ROWS = 16
"""Rows that one warp holds, and so the unit in which the fp32 copy of dQ is laid out."""
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_WEYL = 0x9E3779B9
PHILOX_ROUNDS = 7


class Problem(NamedTuple):
    """The run-time scalars of the forward and backward kernels. An absent tensor has address 0."""

    query_bounds: Long
    key_bounds: Long
    sequences: int
    left: int
    right: int
    top_left: int
    scale: float
    softcap: float
    sinks: Long
    slopes: Long
    slopes_stride: int
    seed: Long
    drop_threshold: int
    keep_scale: float
    bias: Long
    bias_batch_stride: Long
    bias_head_stride: Long
    bias_query_stride: int
    bias_key_stride: int
    processors: int


class Tiling(NamedTuple):
    """A block keeps 64 rows for each of its warpgroups, and streams `block` columns at a time."""

    groups: int
    block: int
    stages: int
    row_stages: int
    rows_in_registers: bool = False
    take_turns: bool = True
    knobs: tuple = ()

    @property
    def rows(self) -> int:
        return 64 * self.groups


@dataclass(frozen=True)
class Attention(Spec):
    family = "attention"

    dtype: str
    head_dim: int
    value_dim: int
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    bias: str = "none"
    """The bias's dtype."""
    bias_per_query: bool = False
    """False where all queries share one row of bias, as in a padding mask."""

    @property
    def tiling(self) -> Tiling:
        raise NotImplementedError


@dataclass(frozen=True)
class AttentionForward(Attention):
    kind = "fmha_forward"
    kernel = "forward:Forward"

    @property
    def tiling(self) -> Tiling:
        if self.head_dim == 256:
            return Tiling(2, 80, 2, 1)
        return Tiling(2, 128, 2, 2 if self.head_dim <= 128 else 1)


@dataclass(frozen=True)
class AttentionBackward(Attention):
    kind = "fmha_backward"
    kernel = "backward:Backward"

    gradients: str = "qkv"
    """Which of q, k and v get their gradient from this kernel."""

    @property
    def transposed(self) -> bool:
        """Whether a block keeps keys and streams queries."""
        return self.gradients != "q"

    @property
    def tiling(self) -> Tiling:
        return Tiling(2, 64 if self.head_dim == 128 else 128, 2, 1)


@dataclass(frozen=True)
class AttentionDelta(Spec):
    """Runs before the backward kernels: each query's `grad_out . out - grad_lse`."""

    kind = "fmha_delta"
    family = "attention"
    kernel = "row_passes:Delta"

    dtype: str
    value_dim: int


@dataclass(frozen=True)
class AttentionRounding(Spec):
    """Runs after the one-pass backward kernel: rounds the fp32 copy of dQ."""

    kind = "fmha_rounding"
    family = "attention"
    kernel = "row_passes:Rounding"

    dtype: str
    head_dim: int
