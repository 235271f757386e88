"""Attention kernels: their variants, tilings and run-time arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from .base import FLOAT8, FLOATS, HALVES, SHARED_BYTES, Long, Spec

MAX_HEAD_DIM = 256
MAX_FORWARD_HEAD_DIM = 512
MAX_LENGTH = 2**29
"""Keeps sums of positions and windows within 32 bits. As a window, it means no limit."""
HEAD_DIM_BUCKETS = ((32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
FORWARD_BUCKETS = (*HEAD_DIM_BUCKETS, (384, 256), (512, 256))
"""Wider values take a launch for each 256 columns."""
CHUNK_ROWS = 16
"""Rows that one warp holds, and so the unit in which the fp32 copy of dQ is laid out."""
PAGE_MULTIPLE = 16
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_WEYL = 0x9E3779B9
PHILOX_ROUNDS = 7
_CHOICES = MappingProxyType(
    {
        "dtype": HALVES,
        "head_dim": sorted({head_dim for head_dim, _ in FORWARD_BUCKETS}),
        "value_dim": sorted({value_dim for _, value_dim in FORWARD_BUCKETS}),
        "bias": ("none", "bool", *FLOATS),
        "gradients": ("qkv", "q", "kv", "k", "v"),
    }
)
_SPARE_SHARED_BYTES = 3072
"""For barriers, the work queue and the epilogue."""


def drop_threshold(probability: float) -> int:
    """A weight is dropped where its 16 random bits are below this."""
    return min(round(probability * 2**16), 2**16 - 1)


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


class Problem(NamedTuple):
    """The run-time scalars of the forward and backward kernels. An absent tensor has address 0."""

    processors: int
    sequences: int
    left: int
    right: int
    top_left: int
    scale: float
    softcap: float
    query_bounds: Long = 0
    key_bounds: Long = 0
    sinks: Long = 0
    slopes: Long = 0
    seed: Long = 0
    bias: Long = 0
    slopes_stride: int = 0
    drop_threshold: int = 0
    keep_scale: float = 1.0
    bias_batch_stride: Long = 0
    bias_head_stride: Long = 0
    bias_query_stride: int = 0
    bias_key_stride: int = 0


class Cache(NamedTuple):
    lengths: Long
    capacity: int
    table: Long
    """0 for a contiguous cache, which is one page for each sequence."""
    table_stride: Long
    page_size: int
    pages: int
    splits: int
    group: int
    """The query heads of a K/V head."""


class Tiling(NamedTuple):
    """A block keeps 64 rows for each of its warpgroups, and streams `block` columns at a time."""

    groups: int
    block: int
    stages: int
    row_stages: int
    turns: int = 1
    """How often in a step the warpgroups take turns to start their products."""
    stages_output: bool = True
    """Whether results leave by TMA, where there is room for it."""
    early_values: bool = False
    """Whether dV starts before dS is computed, which frees registers sooner."""
    paired_tiles: int = 0
    """Up to this many tiles a head, the L2 limits a triangular mask more than its balance does."""

    @property
    def rows(self) -> int:
        return 64 * self.groups


@dataclass(frozen=True)
class Attention(Spec):
    family = "attention"
    choices = _CHOICES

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

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def _paired_tiles(self) -> int:
        return 16 if self.head_dim > 128 else 0

    @property
    def _option_registers(self) -> int:
        return 16 * self.dropout + 8 * self.alibi + 8 * (self.bias != "none")


def _widest_block(limit: int, fits: Callable[[int], bool]) -> int:
    return next((block for block in range(limit, 16, -16) if fits(block)), 16)


@dataclass(frozen=True)
class AttentionForward(Attention):
    kind = "fmha_forward"
    kernel = "forward:Forward"

    tall: bool = False
    """Narrow heads spend most time on the softmax, and four warpgroups hide it better than two."""

    @property
    def can_be_tall(self) -> bool:
        return self.head_dim <= 64 and not (self._option_registers or self.softcap)

    def relatives(self) -> list[Spec]:
        return [replace(self, tall=tall) for tall in (False, True)[: 1 + self.can_be_tall]]

    @property
    def tiling(self) -> Tiling:
        if self.tall:
            return Tiling(4, 64, 4, 2, stages_output=False)
        row_stages = 2 if self.head_dim <= 128 else 1

        def fits(block: int) -> bool:
            per_column = 0.75 + 0.75 * self.bias_per_query + 0.25 * (self.softcap and self.dropout)
            registers = self.value_dim // 2 + per_column * block + self._option_registers
            elements = 128 * self.head_dim * row_stages
            elements += 2 * block * (self.head_dim + self.value_dim)
            return registers <= 196 and 2 * elements + _SPARE_SHARED_BYTES <= SHARED_BYTES

        block = _widest_block(64 if self.value_dim == 256 else 128, fits)
        return Tiling(
            2, block, 2, row_stages, 1, self.head_dim > 64, paired_tiles=self._paired_tiles
        )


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
    def has_one_pass(self) -> bool:
        """Whether "qkv" exists. Its block is fixed, so it has no registers for any option."""
        return self.head_dim in (64, 128) and not (self._option_registers or self.softcap)

    @property
    def folds_statistics(self) -> bool:
        """Whether the products subtract the log-sum-exp and delta themselves."""
        return (
            self.transposed
            and self.head_dim < MAX_HEAD_DIM
            and not (self._option_registers or self.softcap)
        )

    def passes(self, one_pass: bool) -> list["AttentionBackward"]:
        """The kernels that together give all three gradients."""
        split = ("q", "kv") if self.head_dim < MAX_HEAD_DIM else ("q", "k", "v")
        forms = ("qkv",) if one_pass and self.has_one_pass else split
        return [replace(self, gradients=gradients) for gradients in forms]

    def relatives(self) -> list[Spec]:
        helpers = [kind(self.dtype, self.head_dim) for kind in (AttentionDelta, AttentionRounding)]
        one_pass = [*self.passes(True), *helpers] if self.has_one_pass else []
        return list(dict.fromkeys([self, *self.passes(False), *one_pass]))

    @property
    def tiling(self) -> Tiling:
        is_narrow = self.head_dim <= 64
        if self.gradients == "qkv":
            return Tiling(
                2, 128 if is_narrow else 64, 2, 1, 1 if is_narrow else 2, early_values=is_narrow
            )
        both = self.head_dim + self.value_dim
        kept = self.head_dim if self.gradients == "v" else both
        sums = {"kv": both, "v": self.value_dim}.get(self.gradients, self.head_dim) // 2
        per_column = 0.5 if self.gradients == "v" else 1.0
        per_column += 0.75 * self.bias_per_query + 0.25 * (self.softcap + self.dropout)
        per_column += 0.5 * (self.transposed and not self.folds_statistics)

        def fits(block: int) -> bool:
            registers = sums + per_column * block + self._option_registers
            size = 2 * 128 * kept + 2 * block * (2 * both + 8)
            return (
                registers <= (208 if self.head_dim > 128 else 200) and size + 2048 <= SHARED_BYTES
            )

        block = _widest_block(128, fits)
        if is_narrow:
            return Tiling(2, block, 3, 2, 0, early_values=self.transposed)
        turns = 2 * ("k" in self.gradients)
        return Tiling(2, block, 2, 1, turns, not self.transposed, paired_tiles=self._paired_tiles)


@dataclass(frozen=True)
class AttentionOverCache(Attention):
    kind = "fmha_kvcache"
    kernel = "cached:Cached"

    @property
    def tiling(self) -> Tiling:
        return Tiling(
            1, 128 if self.head_dim <= 128 else 64, 3, 2 if self.head_dim <= 128 else 1, turns=0
        )

    def relatives(self) -> list[Spec]:
        return [self, AttentionMerge(self.dtype)]


@dataclass(frozen=True)
class AttentionMerge(Spec):
    kind = "fmha_merge"
    family = "attention"
    choices = _CHOICES
    kernel = "merge:Merge"

    dtype: str


@dataclass(frozen=True)
class ScaledAttentionForward(Attention):
    kind = "scaled_fmha"
    kernel = "scaled:Scaled"
    choices = MappingProxyType({**_CHOICES, "dtype": FLOAT8[:1], "result": (*HALVES, FLOAT8[0])})

    result: str = "bfloat16"

    @property
    def out_dtype(self) -> str:
        return self.result

    @property
    def tiling(self) -> Tiling:
        return {64: Tiling(3, 128, 3, 2), 128: Tiling(3, 96, 3, 2), 256: Tiling(2, 96, 2, 1)}[
            self.head_dim
        ]


@dataclass(frozen=True)
class AttentionDelta(Spec):
    """Runs before the one-pass backward kernel: each query's `grad_out . out - grad_lse`."""

    kind = "fmha_delta"
    family = "attention"
    choices = _CHOICES
    kernel = "row_passes:Delta"

    dtype: str
    head_dim: int


@dataclass(frozen=True)
class AttentionRounding(Spec):
    """Runs after the one-pass backward kernel: rounds the fp32 copy of dQ."""

    kind = "fmha_rounding"
    family = "attention"
    choices = _CHOICES
    kernel = "row_passes:Rounding"

    dtype: str
    head_dim: int
