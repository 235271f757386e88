"""The three kernels that turn a user's lists of blocks into a `BitMask`."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import Address, Long, Spec, runtime
from .bytecode import MAX_INSTRUCTIONS, SLOTS
from .nodes import MAX_TENSORS
from .parts import CELL, PARTIAL, Cells, Problem


class Grid(NamedTuple):
    """The state of each of a user's blocks, of any size: [batches, heads, rows, columns]."""

    states: Address = 0
    batches: int = 1
    heads: int = 1
    rows: int = 0
    columns: int = 0
    block_queries: int = CELL
    block_keys: int = CELL


class BlockList(NamedTuple):
    """For each row of a `Grid`, a count and `width` columns. Both are 0 where there is no list."""

    counts: Address = 0
    columns: Address = 0
    width: int = 0


@dataclass(frozen=True)
class MaskPass(Spec):
    family = "attention"

    grid: Grid = runtime(Grid())
    problem: Problem = runtime(Problem())
    cells: Cells = runtime(Cells())
    pending: Address = runtime(0)
    """How many cells need bits, and then their indices."""


@dataclass(frozen=True)
class BlockStates(MaskPass):
    kind = "mask_states"
    kernel = "mask_lists:BlockStates"

    partial: BlockList = runtime(BlockList())
    full: BlockList = runtime(BlockList())
    partial_state: int = runtime(PARTIAL)
    """`FULL` where the mask function hides nothing."""


@dataclass(frozen=True)
class CellLists(MaskPass):
    kind = "mask_lists"
    kernel = "mask_lists:CellLists"


@dataclass(frozen=True)
class MaskBits(MaskPass):
    """Runs the instructions of `bytecode.py`. It also sorts the rows by their length."""

    kind = "mask_bits"
    kernel = "mask_bits:MaskBits"
    choices = MappingProxyType({"slots": (SLOTS // 2, SLOTS)})

    slots: int = SLOTS
    """Fewer make room for more CTAs, which hide each other's branches."""
    is_long: int = runtime(0)
    """Whether its integers have 64 bits."""
    ctas: int = runtime(0)
    instructions: int = runtime(0)
    code: tuple[Long, ...] = runtime((0,) * MAX_INSTRUCTIONS)
    tensors: tuple[Long, ...] = runtime((0,) * (MAX_TENSORS + 2))
    """The function's, and then the grid's states."""

    @property
    def ctas_per_sm(self) -> int:
        return 2 * SLOTS // self.slots

    def variants(self) -> list[Spec]:
        return [MaskBits(slots) for slots in self.choices["slots"]]
