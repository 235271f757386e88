"""The parts of attention: masks, block iterators, tile schedulers, score changes and dropout."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from ..base import FLOATS, ITEM_BYTES, Address, Long, Part, runtime
from ..tile_counter import TileCounter
from .programs import parsed
from .ranges import POSITION_LIMIT

MAX_LENGTH = POSITION_LIMIT
"""Keeps sums of positions and windows within 32 bits. As a window, it means no limit."""
REPEATED_KEYS = 128
CELL = 128
"""A mask that is data divides the scores into cells of so many queries and keys."""
CELL_BYTES = CELL * CELL // 8
EMPTY, FULL, PARTIAL, CLIPPED = range(4)
"""The states of a cell. The last two have bits: a clipped one is full up to the ends."""
LIST_HEADER = 2
TENSOR_TABLE = 64


class Problem(NamedTuple):
    batches: int = 0
    """1 for packed sequences, whose `queries` and `keys` are totals."""
    sequences: int = 0
    queries: int = 0
    keys: int = 0
    heads: int = 0
    kv_heads: int = 0
    query_bounds: Address = 0
    key_bounds: Address = 0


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


class CellTables(NamedTuple):
    """Of the cells, with either queries or keys as rows. Both are [masks, rows of cells, ...]."""

    lists: Address = 0
    """How many of a row's cells are not empty; which row comes at this place, when the longest come
    first; and then the first column of each of those cells, plus its state."""
    bits: Address = 0
    """For each cell, two words for each of 256 threads, in the order of their scores."""


class Cells(NamedTuple):
    batches: int = 1
    """1 where all share a mask, as `heads`."""
    heads: int = 1
    states: Address = 0
    """[masks, cells of queries, cells of keys]."""
    by_query: CellTables = CellTables()
    by_key: CellTables = CellTables()


@dataclass(frozen=True)
class BitMask(Mask):
    """A bit for each score of the cells that are neither empty nor full."""

    cells: Cells = runtime(Cells())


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
class ListedBlocks(BlockIterator):
    """Those of the cells that a `BitMask` lists."""


@dataclass(frozen=True)
class Scheduler(Part):
    """Says which tiles a persistent CTA works on."""

    is_abstract = True

    ctas: int = runtime(0)
    heads: int = runtime(0)
    """Of the output."""
    heads_per_kv_head: int = runtime(1)
    tile_counter: TileCounter = runtime(TileCounter())
    lead: int = runtime(640)
    """So many columns hide the time that it takes to fetch, locate and load the next tile."""


@dataclass(frozen=True)
class PairedTiles(Scheduler):
    """Under a triangular mask, the first `paired_heads` make `pairs` of a long and a short tile."""

    triangular: int = runtime(0)
    paired_heads: int = runtime(0)
    pairs: int = runtime(0)
    batches_first: int = runtime(0)
    """Whether neighbouring tile indices differ in their batch, and not in their head."""


@dataclass(frozen=True)
class CacheTiles(Scheduler):
    """A tile for each split of each sequence of a cache. Without `lengths`, all are full."""

    lengths: Address = runtime(0)
    starts: Address = runtime(0)
    """How many slots of each are padding, if any."""


@dataclass(frozen=True)
class ListedTiles(Scheduler):
    """Head by head, but the tiles of the last `sorted_heads` come longest first."""

    sorted_heads: int = runtime(0)


@dataclass(frozen=True)
class ScoreChange(Part):
    """Happens to a score between its MMA and the softmax. Its registers narrow a kernel's block."""

    is_abstract = True
    registers: ClassVar[int] = 0

    @property
    def is_padding(self) -> bool:
        """Whether it only hides keys from all queries. The kernel's mask then does that for it."""
        return False

    @property
    def has_derivative(self) -> bool:
        """Whether that is other than 1, and so must be held beside the probabilities."""
        return False

    def frozen(self) -> "ScoreChange":
        """The same, but it does not learn."""
        return self

    def at_other_sizes(self) -> list["ScoreChange"]:
        """What may take its place, itself included."""
        return [self]

    @property
    def is_light(self) -> bool:
        """Whether it needs its registers only while it is applied."""
        return False

    @property
    def learns(self) -> bool:
        """Whether the kernel for dQ also adds up the gradient of a tensor that it reads."""
        return False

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
    cap: float = runtime(0.0)

    @property
    def has_derivative(self) -> bool:
        return True


class BiasGradient(NamedTuple):
    """It starts as zeros, and has dense rows of an even length. Strides are as the bias's."""

    address: Address = 0
    batch_stride: Long = 0
    head_stride: Long = 0
    query_stride: Long = 0


@dataclass(frozen=True)
class Bias(ScoreChange):
    """Strides are in bytes, and 0 where it broadcasts.

    One that is `per_query` has aligned, dense rows: of all keys, or of `REPEATED_KEYS` equal ones.
    """

    choices = MappingProxyType(
        {"dtype": ("bool", *FLOATS), "gradient": ("none", "added", "added_by_key", *FLOATS)}
    )
    registers = 8

    dtype: str
    per_query: bool = False
    """False where all queries share one row, as in a padding mask."""
    gradient: str = "none"
    """Each score's is stored in this dtype, or added to an fp32 sum that all queries may share."""
    target: BiasGradient = runtime(BiasGradient())
    address: Address = runtime(0)
    batch_stride: Long = runtime(0)
    head_stride: Long = runtime(0)
    query_stride: int = runtime(0)
    key_stride: int = runtime(0)

    @property
    def is_padding(self) -> bool:
        return self.dtype == "bool" and not self.per_query

    @property
    def score_bytes(self) -> int:
        return ITEM_BYTES.get(self.dtype, 1) * self.per_query

    @property
    def needs_query(self) -> bool:
        return self.per_query

    @property
    def learns(self) -> bool:
        return self.gradient != "none"

    def frozen(self) -> ScoreChange:
        return replace(self, gradient="none")

    def at_other_sizes(self) -> list[ScoreChange]:
        """A batch of one, say, broadcasts nothing."""
        forms = (self.dtype, "added", *["added_by_key"] * (not self.per_query))
        return [self, *(replace(self, gradient=form) for form in forms if self.learns)]


@dataclass(frozen=True)
class Alibi(ScoreChange):
    registers = 8

    slopes: Address = runtime(0)
    sequence_stride: int = runtime(0)

    @property
    def needs_query(self) -> bool:
        return True


@dataclass(frozen=True)
class GroupedAlibi(Alibi):
    """For the rows of a `GroupedBand`."""

    group: int = runtime(1)

    @property
    def needs_query(self) -> bool:
        return False


@dataclass(frozen=True)
class ScoreFunction(ScoreChange):
    """A program of `programs.py`, which takes the scaled score and gives the logit."""

    registers = 8

    program: str
    learned: int = 0
    """A bit for each tensor that gets a gradient. Those are contiguous."""
    tensors: tuple[Long, ...] = runtime((0,) * TENSOR_TABLE)
    """For each: its address, that of its fp32 gradient, and each dimension's size and stride in
    bytes. The last dimension is dense."""
    closed_bounds: int = runtime(0)
    """Whether a value on a clamp's bound gets the whole gradient."""

    @property
    def has_derivative(self) -> bool:
        return not parsed(self.program).only_adds

    @property
    def is_light(self) -> bool:
        return True

    @property
    def learns(self) -> bool:
        return self.learned != 0

    def frozen(self) -> ScoreChange:
        return replace(self, learned=0)

    @property
    def needs_query(self) -> bool:
        return True

    def _words(self) -> Iterator[str]:
        yield f"{zlib.crc32(self.program.encode()):08x}"
        yield from [f"learned_{self.learned}"] * self.learns

    def validate(self) -> None:
        super().validate()
        program = parsed(self.program)
        self.require(program.nodes[program.result].kind == "float", "its result must be a float")
        entries = sum(2 + 2 * rank for rank in program.ranks)
        self.require(entries <= TENSOR_TABLE, "its tensors have too many dimensions")


@dataclass(frozen=True)
class Dropout(Part):
    seed: Address = runtime(0)
    threshold: int = runtime(0)
    keep_scale: float = runtime(1.0)
