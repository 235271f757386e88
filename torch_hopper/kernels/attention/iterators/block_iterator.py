"""What a block iterator can do."""

from collections.abc import Iterator

from ....specs.attention import parts
from ....specs.attention.kernels import Tiling
from ...common.dsl import Value, Var
from ..masks.mask import Mask
from ..work import Work


class Walk:
    """A forward kernel's place in its tile. It outlasts the loops of single tiles."""

    column: Var

    def open(self, work: Work) -> None:
        raise NotImplementedError

    def is_edge(self, start: Value, unmasked: list[Value]) -> Value:
        """Whether the current block needs the mask. `unmasked` is the mask's `unmasked_starts`."""
        raise NotImplementedError

    def is_last(self, work: Work) -> Value:
        raise NotImplementedError

    def advance(self) -> None:
        raise NotImplementedError


class BlockIterator:
    def __init__(self, part: parts.BlockIterator, mask: Mask, tiling: Tiling) -> None:
        self.part, self.mask, self.tiling = part, mask, tiling

    def plan(self, work: Work, descends: Value = False, rotates: Value = None) -> Work:
        """In the scheduler's warp: fills the first four fields, which are all that others read."""
        raise NotImplementedError

    def column(self, work: Work, index: Value) -> Value:
        """Where a tile's block starts."""
        raise NotImplementedError

    def visits(self, work: Work, unmasked: list[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """A run-time loop over a tile's blocks: the index, the start and `Walk.is_edge` of each."""
        raise NotImplementedError

    def walk(self) -> Walk:
        raise NotImplementedError
