"""Attention kernels. Each is a main loop with the parts in `parts.py`, and a tiling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from ..base import FLOAT8, HALVES, ITEM_BYTES, SHARED_BYTES, Address, Long, Spec, runtime
from .masks import BlockStates, CellLists, MaskBits
from .parts import (
    CELL,
    Band,
    Bias,
    BitMask,
    BlockIterator,
    CacheTiles,
    ConsecutiveBlocks,
    Dropout,
    GroupedBand,
    ListedBlocks,
    ListedTiles,
    Mask,
    PairedTiles,
    Problem,
    Scheduler,
    ScoreChange,
    SplitBlocks,
)

MAX_HEAD_DIM = 256
MAX_FORWARD_HEAD_DIM = 512
HEAD_DIM_BUCKETS = ((32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (160, 160), (256, 256))
FORWARD_BUCKETS = (*HEAD_DIM_BUCKETS, (384, 256), (512, 256))
"""Wider values take a launch for each 256 columns."""
WIDE_BUCKET = 512, 512
"""The backward's, for all that is wider than `MAX_HEAD_DIM`."""
CHUNK_ROWS = 16
"""Rows that one warp holds, and so the unit in which the fp32 copy of dQ is laid out."""
PAGE_MULTIPLE = 16
SCORE_STAGES = 2
COARSE_LSE = 2.0**14
"""From this magnitude on, an fp32 log-sum-exp is too coarse to give the probabilities again."""
LSE_ROUNDING = 2.0**-22
"""Relative: two log-sum-exps that differ by less may be of the same logits."""
_SPARE_SHARED_BYTES = 3072
"""For barriers, the work queue and the epilogue."""
LISTED: dict[str, Any] = {"mask": BitMask(), "iterator": ListedBlocks(), "scheduler": ListedTiles()}
"""The parts of attention under a mask that is data."""


class Heads(NamedTuple):
    """A [batch, length, heads, width] tensor. Strides are in bytes, and the width in 16 bits."""

    address: Address = 0
    batch_stride: Long = 0
    row_stride: Long = 0
    head_stride: Long = 0
    width: int = 0


class Tiling(NamedTuple):
    """A CTA keeps 64 rows for each of its warpgroups, and streams `block` columns at a time."""

    warpgroups: int
    block: int
    stages: int
    row_stages: int
    turns: int = 1
    """How often in a step the warpgroups take turns to start their MMAs."""
    stages_output: bool = True
    """Whether results leave by TMA, where there is room for it."""
    early_values: bool = False
    """Whether dV starts before dS is computed, which frees registers sooner."""
    paired_tiles: int = 0
    """Up to this many tiles a head, the L2 limits a triangular mask more than its balance does."""
    twins: int = 1
    """How many warpgroups have the same rows, and divide the columns of the result."""

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups // self.twins


@dataclass(frozen=True)
class Attention(Spec):
    family = "attention"
    choices = MappingProxyType({"dtype": HALVES})
    buckets: ClassVar[tuple[tuple[int, int], ...]] = HEAD_DIM_BUCKETS
    can_be_listed: ClassVar[bool] = False

    dtype: str
    head_dim: int
    value_dim: int
    score_changes: tuple[ScoreChange, ...] = ()
    dropout: Dropout | None = None
    mask: Mask = Band()
    iterator: BlockIterator = ConsecutiveBlocks()
    scheduler: Scheduler = PairedTiles()
    problem: Problem = runtime(Problem())
    scale: float = runtime(1.0)
    """Above 0."""
    q: Heads = runtime(Heads())
    k: Heads = runtime(Heads())
    v: Heads = runtime(Heads())
    out: Heads = runtime(Heads())
    lse: Address = runtime(0)
    """Contiguous, [batch, heads, queries]."""

    @property
    def tiling(self) -> Tiling:
        raise NotImplementedError

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def value_dtype(self) -> str:
        """Of the MMA of the probabilities and the values."""
        return self.dtype

    @property
    def item_bytes(self) -> tuple[int, int, int]:
        """Of q, k and v in memory."""
        return ITEM_BYTES[self.dtype], ITEM_BYTES[self.dtype], ITEM_BYTES[self.value_dtype]

    @property
    def tile_widths(self) -> tuple[int, int]:
        """Of q and k, and of v, in shared memory."""
        return self.head_dim, self.value_dim

    @property
    def padding(self) -> Bias | None:
        return next((c for c in self.score_changes if isinstance(c, Bias) and c.is_padding), None)

    @property
    def _changes_in_main_loop(self) -> list[ScoreChange]:
        return [change for change in self.score_changes if not change.is_padding]

    @property
    def is_plain(self) -> bool:
        return not (self._changes_in_main_loop or self.dropout)

    @property
    def is_listed(self) -> bool:
        return isinstance(self.mask, BitMask)

    @property
    def learns(self) -> bool:
        return any(change.learns for change in self.score_changes)

    @property
    def _paired_tiles(self) -> int:
        return 16 if self.head_dim > 128 else 0

    @property
    def has_derivative(self) -> bool:
        return any(change.has_derivative for change in self.score_changes)

    @property
    def score_bytes(self) -> int:
        return sum(change.score_bytes for change in self.score_changes)

    @property
    def needs_query(self) -> bool:
        return bool(self.dropout) or any(change.needs_query for change in self.score_changes)

    @property
    def _part_registers(self) -> int:
        return sum(c.registers for c in self._changes_in_main_loop) + 16 * bool(self.dropout)

    def _streamed_bytes(self, block: int) -> int:
        """Of what is streamed to the score changes."""
        return SCORE_STAGES * 128 * block * self.score_bytes

    def validate(self) -> None:
        super().validate()
        self.require((self.head_dim, self.value_dim) in self.buckets, f"heads are {self.buckets}")
        streams = sum(change.score_bytes > 0 for change in self.score_changes)
        self.require(streams <= 1, "one warp streams to the score changes")
        late = any(change.has_derivative for change in self.score_changes[1:])
        self.require(not (late and self.learns), "only the first change may have a derivative")
        self.require(not (self.padding and self.is_listed), "only a band takes a padding mask")
        listed = LISTED if self.is_listed and self.can_be_listed else {}
        usual = type(self)(self.dtype, self.head_dim, self.value_dim, **listed)
        for name in ("mask", "iterator", "scheduler"):
            part = getattr(usual, name)
            self.require(getattr(self, name) == part, f"its {name} must be {part.label}")

    def _widest_block(self, limit: int, fits: Callable[[int], bool], has_panels: bool) -> int:
        """One that `has_panels` is also the width of a tile in shared memory, perhaps of bytes."""
        step = 32 if has_panels else 16
        blocks = (b for b in range(limit, step, -step) if not (self.is_listed and CELL % b))
        return next(filter(fits, blocks), step)

    def _mask_kernels(self) -> list[Spec]:
        return [BlockStates(), CellLists(), *MaskBits().variants()] if self.is_listed else []


@dataclass(frozen=True)
class AttentionForward(Attention):
    kind = "fmha_forward"
    kernel = "forward:Forward"
    buckets, can_be_listed = FORWARD_BUCKETS, True

    tall: bool = False
    """Narrow heads spend most time on the softmax, and four warpgroups hide it better than two."""
    wide_panels: bool = False
    """Heads of 96 lie in tiles of 128: TMA is slow on narrow panels that start within a sector."""
    sinks: Address = runtime(0)

    @property
    def score_bytes(self) -> int:
        """The widest heads fill shared memory, so their score changes read global memory."""
        return 0 if self.head_dim == MAX_FORWARD_HEAD_DIM else super().score_bytes

    @property
    def can_be_tall(self) -> bool:
        return self.head_dim <= 64 and self.is_plain and not self.is_listed

    @property
    def can_split_kv(self) -> bool:
        """Whether `AttentionOverCache` can take its place."""
        return self.head_dim <= MAX_HEAD_DIM and not (self.needs_query or self.is_listed)

    def in_wide_panels(self) -> "AttentionForward":
        return replace(self, wide_panels=self.head_dim == 96)

    @property
    def tile_widths(self) -> tuple[int, int]:
        return (128, 128) if self.wide_panels else super().tile_widths

    def variants(self) -> list[Spec]:
        forms: list[Spec] = [replace(self, tall=t) for t in (False, True)[: 1 + self.can_be_tall]]
        forms += [self.in_wide_panels()] * (self.head_dim == 96)
        split = AttentionOverCache(self.dtype, self.head_dim, self.value_dim, self.score_changes)
        return forms + split.variants() * self.can_split_kv + self._mask_kernels()

    def validate(self) -> None:
        super().validate()
        self.require(self.can_be_tall or not self.tall, "only plain narrow heads are tall")
        self.require(self.head_dim == 96 or not self.wide_panels, "only 96 has wide panels")

    @property
    def tiling(self) -> Tiling:
        if self.tall:
            return Tiling(4, 64, 4, 2, stages_output=False)

        def fits(block: int, row_stages: int = 1) -> bool:
            per_column = 0.75 + 0.25 * bool(self.has_derivative and self.dropout)
            registers = self.value_dim // 2 + per_column * block + self._part_registers
            elements = 128 * self.tile_widths[0] * row_stages + 2 * block * sum(self.tile_widths)
            size = 2 * elements + self._streamed_bytes(block) + _SPARE_SHARED_BYTES
            return registers <= 196 and size <= SHARED_BYTES

        block = self._widest_block(64 if self.value_dim == 256 else 128, fits, self.score_bytes > 0)
        row_stages = 2 if self.head_dim <= 128 and fits(block, 2) else 1
        return Tiling(
            2, block, 2, row_stages, 1, self.head_dim > 64, paired_tiles=self._paired_tiles
        )


@dataclass(frozen=True)
class AttentionGradient(Attention):
    """What the kernels of the backward share. Statistics are laid out as `lse` is."""

    can_be_listed = True

    grad_out: Heads = runtime(Heads())
    grad_lse: Address = runtime(0)
    delta: Address = runtime(0)
    corrections: Address = runtime(0)
    """Two floats for each query, which take the place of a coarse log-sum-exp."""
    grad_q: Heads = runtime(Heads())
    """Or its fp32 copy, whose rows are chunks."""


@dataclass(frozen=True)
class AttentionBackward(AttentionGradient):
    kind = "fmha_backward"
    kernel = "backward:Backward"
    choices = MappingProxyType({"dtype": HALVES, "gradients": ("qkv", "q", "kv", "k", "v")})

    buckets = (*HEAD_DIM_BUCKETS, WIDE_BUCKET)

    gradients: str = "qkv"
    """Which of q, k and v get their gradient from this kernel."""
    grad_k: Heads = runtime(Heads())
    """With `scheduler.heads`, as `grad_v`. Each of those sums `members` query heads."""
    grad_v: Heads = runtime(Heads())
    members: int = runtime(1)
    power_scale: float = runtime(1.0)
    """`scale` times log2(e), both in fp32. The main loop has no register to keep it in."""

    @property
    def transposed(self) -> bool:
        """Whether a CTA keeps keys and streams queries."""
        return self.gradients != "q"

    @property
    def has_one_pass(self) -> bool:
        """Whether "qkv" exists. Its block is fixed, so it has no registers to hold anything."""
        holds = self.dropout or self.has_derivative or self.learns
        is_full = self.head_dim == 64 and self.is_listed and not self.is_plain
        are_light = all(change.is_light for change in self._changes_in_main_loop)
        return self.head_dim in (64, 128) and are_light and not (holds or is_full)

    @property
    def folds_statistics(self) -> bool:
        """Whether the MMAs subtract the log-sum-exp and delta themselves."""
        is_linear = not (self.has_derivative or self.dropout)
        return self.transposed and self.head_dim < MAX_HEAD_DIM and is_linear

    def passes(self, one_pass: bool) -> tuple[str, ...]:
        """The `gradients` of the kernels that together give all three."""
        split = ("q", "kv") if self.head_dim < MAX_HEAD_DIM else ("q", "k", "v")
        return ("qkv",) if one_pass and self.has_one_pass else split

    def for_pass(self, gradients: str) -> "AttentionBackward":
        """Only the kernel for dQ learns."""
        changes = (change if gradients == "q" else change.frozen() for change in self.score_changes)
        return replace(self, score_changes=tuple(changes), gradients=gradients)

    def variants(self) -> list[Spec]:
        forms = dict.fromkeys(self.passes(False) + self.passes(True))
        kernels: list[Spec] = [
            replace(self, score_changes=changes).for_pass(gradients)
            for changes in product(*(change.at_other_sizes() for change in self.score_changes))
            for gradients in forms
        ]
        if self.has_one_pass:
            listed = LISTED if self.is_listed else {}
            sizes = self.dtype, self.head_dim, self.value_dim
            kernels.append(AttentionDelta(*sizes, self.score_changes, **listed))
            kernels.append(AttentionRounding(self.dtype, self.head_dim))
        return kernels + self._mask_kernels()

    def validate(self) -> None:
        super().validate()
        self.require(self in self.variants(), "these gradients do not share a pass")
        takes_bytes = self.is_listed or self.score_bytes == 1
        self.require(self.tiling.twins == 1 or not takes_bytes, "wide heads take no mask of bits")

    @property
    def tiling(self) -> Tiling:
        if self.head_dim > MAX_HEAD_DIM:
            block = 32 if self.gradients == "v" else 16
            return Tiling(2, block, 2, 1, turns=0, stages_output=False, twins=2)
        is_narrow = self.head_dim <= 64
        if self.gradients == "qkv":
            return Tiling(
                2, 128 if is_narrow else 64, 2, 1, 1 if is_narrow else 2, early_values=is_narrow
            )
        both = self.head_dim + self.value_dim
        kept = self.head_dim if self.gradients == "v" else both
        accumulated = {"kv": both, "v": self.value_dim}.get(self.gradients, self.head_dim) // 2
        per_column = 0.5 if self.gradients == "v" else 1.0
        per_column += 0.25 * (self.has_derivative + bool(self.dropout))
        per_column += 0.25 * (self.has_derivative and self.learns)
        per_column += 0.5 * (self.transposed and not self.folds_statistics)

        if not self.transposed:  # which also holds its rows' statistics
            accumulated += 24 * any(c.is_light or c.learns for c in self.score_changes)
            accumulated += 8 * bool(self.padding)  # which go to the warp that reads the mask
        row_stages, stages = 1 + is_narrow, 3 if is_narrow and not self.score_bytes else 2

        def fits(block: int) -> bool:
            registers = accumulated + per_column * block + self._part_registers
            size = row_stages * 2 * 128 * kept + stages * block * (2 * both + 8)
            size += self._streamed_bytes(block)
            return (
                registers <= (208 if self.head_dim > 128 else 200) and size + 2048 <= SHARED_BYTES
            )

        block = self._widest_block(128, fits, self.score_bytes > 0 and not self.transposed)
        if is_narrow:
            return Tiling(2, block, stages, row_stages, 0, early_values=self.transposed)
        turns = 2 * ("k" in self.gradients)
        return Tiling(2, block, 2, 1, turns, not self.transposed, paired_tiles=self._paired_tiles)


@dataclass(frozen=True)
class AttentionDelta(AttentionGradient):
    """Runs before the one-pass backward: each query's statistics, and a cleared copy of dQ."""

    kind = "fmha_delta"
    kernel = "row_passes:Delta"
    buckets = (64, 64), (128, 128)

    chunks: int = runtime(0)


@dataclass(frozen=True)
class AttentionRounding(Spec):
    """Runs after the one-pass backward: scales and rounds the fp32 copy of dQ."""

    kind = "fmha_rounding"
    family = "attention"
    kernel = "row_passes:Rounding"
    choices = MappingProxyType({"dtype": HALVES, "head_dim": (64, 128)})

    dtype: str
    head_dim: int
    problem: Problem = runtime(Problem())
    scale: float = runtime(1.0)
    copy: Heads = runtime(Heads())
    chunks: int = runtime(0)
    grad_q: Heads = runtime(Heads())


class Pages(NamedTuple):
    table: Address = 0
    """0 for a contiguous cache, which is one page for each sequence."""
    table_stride: Long = 0
    size: int = 0
    pages: int = 0


class PageStrides(NamedTuple):
    """Of pages and slots, in a `unit` of bytes that divides both."""

    unit: Long = 0
    page: int = 0
    slot: int = 0


@dataclass(frozen=True)
class AttentionOverCache(Attention):
    """Its heads are K/V heads. Each split of the keys writes a batch of `out` and of `lse`.

    A log-sum-exp is two terms there, as their sum may be too coarse for `AttentionMerge`.
    """

    kind = "fmha_kvcache"
    kernel = "cached:Cached"

    mask: Mask = GroupedBand()
    iterator: SplitBlocks = SplitBlocks()
    scheduler: Scheduler = CacheTiles()
    pages: Pages = runtime(Pages())
    k_strides: PageStrides = runtime(PageStrides())
    v_strides: PageStrides = runtime(PageStrides())
    skips_merge: int = runtime(0)
    """Whether there is one split, whose `out` and `lse` are the final results."""

    @property
    def can_skip_merge(self) -> bool:
        """Only beside a padding mask, as in `generate`, where a launch costs most."""
        return self.padding is not None

    @property
    def tiling(self) -> Tiling:
        block, row_stages = (128, 2) if self.head_dim <= 128 else (64, 1)
        return Tiling(1, block, 3, row_stages, turns=0, stages_output=False)

    def variants(self) -> list[Spec]:
        return [self, AttentionMerge(self.dtype)]

    def validate(self) -> None:
        super().validate()
        self.require(not self.needs_query, "its rows are not positions, which these parts need")


class HeadScales(NamedTuple):
    """fp32, for each sequence and K/V head. Strides count elements. An absent scale is 1."""

    address: Address = 0
    batch_stride: int = 0
    head_stride: int = 0


@dataclass(frozen=True)
class AttentionOverNarrowCache(AttentionOverCache):
    """The cache is e4m3, and `dtype` is that of the queries."""

    kind = "fmha_kvcache_e4m3"
    kernel = "narrow_cache:NarrowCache"

    scale_k: HeadScales = runtime(HeadScales())
    scale_v: HeadScales = runtime(HeadScales())

    @property
    def item_bytes(self) -> tuple[int, int, int]:
        return 2, 1, 1

    @property
    def tiling(self) -> Tiling:
        return super().tiling._replace(stages=4)


@dataclass(frozen=True)
class AttentionMerge(Spec):
    kind = "fmha_merge"
    family = "attention"
    kernel = "merge:Merge"
    choices = Attention.choices

    dtype: str
    problem: Problem = runtime(Problem())
    splits: int = runtime(1)
    part_outs: Heads = runtime(Heads())
    part_lses: Address = runtime(0)
    sinks: Address = runtime(0)
    out: Heads = runtime(Heads())
    lse: Address = runtime(0)


@dataclass(frozen=True)
class ScaledAttentionForward(Attention):
    """Its `scale` may have any sign. Beside int8 queries and keys, it takes 16-bit values."""

    kind = "scaled_fmha"
    kernel = "scaled:Scaled"
    choices = MappingProxyType({"dtype": (FLOAT8[0], "int8"), "result": (*HALVES, FLOAT8[0])})
    buckets = (64, 64), (128, 128), (256, 256)

    result: str = "bfloat16"
    scale_q: HeadScales = runtime(HeadScales())
    scale_k: HeadScales = runtime(HeadScales())
    scale_v: HeadScales = runtime(HeadScales())
    scale_out: HeadScales = runtime(HeadScales())

    @property
    def out_dtype(self) -> str:
        return self.result

    @property
    def value_dtype(self) -> str:
        """Of the probabilities too, which need the result's range."""
        if self.dtype != "int8":
            return self.dtype
        return "float16" if self.result == "float16" else "bfloat16"

    @property
    def tiling(self) -> Tiling:
        sizes = {64: (3, 128, 3, 2), 128: (3, 96, 3, 2), 256: (2, 96, 2, 1)}
        if self.dtype == "int8":
            sizes = {64: (4, 64, 4, 2), 128: (2, 128, 3, 2), 256: (2, 64, 3, 2)}
        return Tiling(*sizes[self.head_dim], stages_output=False)

    def validate(self) -> None:
        super().validate()
        self.require(
            not (self._part_registers or self.padding), "it has no registers for these parts"
        )
