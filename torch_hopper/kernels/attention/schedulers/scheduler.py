"""What attention's tile schedulers have in common."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ....specs.attention import parts
from ....specs.attention.kernels import Attention
from ...common import ptx
from ...common.dynamic_scheduler import DynamicScheduler
from ...common.shared import Arena
from ..iterators.block_iterator import BlockIterator
from ..tensors import extents
from ..work import Work

Declared = TypeVar("Declared", bound=parts.Scheduler)


class Scheduler(Generic[Declared]):
    def __init__(
        self, part: Declared, spec: Attention, iterator: BlockIterator, transposed: bool
    ) -> None:
        self.part, self.spec, self.transposed = part, spec, transposed
        self.iterator, self.mask = iterator, iterator.mask
        self.rows, self.columns = extents(spec.problem)[:: -1 if transposed else 1]

    def join(self, arena: Arena) -> None:
        """In all threads."""
        lead = ptx.ceil_div(self.part.lead, self.spec.tiling.block)
        self.dynamic_scheduler = DynamicScheduler(arena, self.part.tile_counter, lead)

    def run(self, start: Callable[[Work], None]) -> None:
        """One warp walks through this CTA's tiles."""
        raise NotImplementedError

    def completed(self, work: Work) -> Work:
        """With all that its iterator needs."""
        kv_head = ptx.unsigned_divmod(work.head, self.part.heads_per_kv_head)[0]
        return self.mask.aligned(work._replace(kv_head=kv_head))
