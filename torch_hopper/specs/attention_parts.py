"""The parts of attention: masks, block iterators, tile schedulers, score changes and dropout."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from .base import FLOATS, ITEM_BYTES, Address, Long, Part, runtime
from .tickets import Tickets

MAX_LENGTH = 2**29
"""Keeps sums of positions and windows within 32 bits. As a window, it means no limit."""
REPEATED_KEYS = 128
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_WEYL = 0x9E3779B9
PHILOX_ROUNDS = 7


@dataclass(frozen=True)
class Mask(Part):
    """Says which scores are visible."""

    is_abstract = True


@dataclass(frozen=True)
class Band(Mask):
    """A query sees from `left` keys before its position to `right` keys after it."""

    left: int = runtime(MAX_LENGTH)
    right: int = runtime(MAX_LENGTH)
    top_left: int = runtime(0)

    @property
    def is_triangular(self) -> bool:
        return (self.left == MAX_LENGTH) != (self.right == MAX_LENGTH)


@dataclass(frozen=True)
class GroupedBand(Band):
    """Each position has `group` rows: the query heads of one K/V head."""

    group: int = runtime(1)


@dataclass(frozen=True)
class BlockIterator(Part):
    """Says which blocks of columns a tile visits, and in what order."""

    is_abstract = True


@dataclass(frozen=True)
class ConsecutiveBlocks(BlockIterator):
    """All from the first that the mask shows to the last."""


@dataclass(frozen=True)
class SplitBlocks(ConsecutiveBlocks):
    """One of `splits` runs of those."""

    splits: int = runtime(1)


@dataclass(frozen=True)
class Scheduler(Part):
    """Says which tiles a persistent CTA works on."""

    is_abstract = True

    ctas: int = runtime(0)
    heads: int = runtime(0)
    """Of the output."""
    heads_per_kv_head: int = runtime(1)
    tickets: Tickets = runtime(Tickets())


@dataclass(frozen=True)
class PairedTiles(Scheduler):
    """Under a triangular mask, the first `paired_heads` make `pairs` of a long and a short tile."""

    triangular: int = runtime(0)
    paired_heads: int = runtime(0)
    pairs: int = runtime(0)
    batches_first: int = runtime(0)
    """Whether neighbouring tickets differ in their batch, and not in their head."""


@dataclass(frozen=True)
class CacheTiles(Scheduler):
    """A tile for each split of each sequence of a cache. Without `lengths`, all are full."""

    lengths: Address = runtime(0)


@dataclass(frozen=True)
class ScoreChange(Part):
    """Happens to a score between its MMA and the softmax. Its registers narrow a kernel's block."""

    is_abstract = True
    registers: ClassVar[int] = 0
    has_derivative: ClassVar[bool] = False
    """Whether that is other than 1, and so must be held beside the probabilities."""

    @property
    def score_bytes(self) -> int:
        """For each score, of a tensor that is streamed to it."""
        return 0

    @property
    def needs_query(self) -> bool:
        """Whether it depends on the query's position."""
        return False


@dataclass(frozen=True)
class Softcap(ScoreChange):
    has_derivative = True

    cap: float = runtime(0.0)


@dataclass(frozen=True)
class Bias(ScoreChange):
    """Strides are in bytes, and 0 where it broadcasts.

    One that is `per_query` has aligned, dense rows: of all keys, or of `REPEATED_KEYS` equal ones.
    """

    choices = MappingProxyType({"dtype": ("bool", *FLOATS)})
    registers = 8

    dtype: str
    per_query: bool = False
    """False where all queries share one row, as in a padding mask."""
    address: Address = runtime(0)
    batch_stride: Long = runtime(0)
    head_stride: Long = runtime(0)
    query_stride: int = runtime(0)
    key_stride: int = runtime(0)

    @property
    def score_bytes(self) -> int:
        return ITEM_BYTES.get(self.dtype, 1) * self.per_query

    @property
    def needs_query(self) -> bool:
        return self.per_query


@dataclass(frozen=True)
class Alibi(ScoreChange):
    registers, needs_query = 8, True

    slopes: Address = runtime(0)
    sequence_stride: int = runtime(0)


def drop_threshold(probability: float) -> int:
    """A probability is dropped where its 16 random bits are below this."""
    return min(round(probability * 2**16), 2**16 - 1)


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


@dataclass(frozen=True)
class Dropout(Part):
    seed: Address = runtime(0)
    threshold: int = runtime(0)
    keep_scale: float = runtime(1.0)
