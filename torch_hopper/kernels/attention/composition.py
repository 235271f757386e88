"""What every attention kernel is made of: a mask, a block iterator and a tile scheduler."""

from typing import Any, TypeVar

from ...specs.attention.kernels import SCORE_STAGES, Attention, Heads
from ...specs.base import Part
from ..common.dsl import TensorMap
from ..common.kernel import Kernel, Launch, Maps, part_class
from ..common.queue import WorkQueue
from ..common.roles import specialised_launch
from ..common.shared import Arena
from .iterators.block_iterator import BlockIterator
from .loading import Buffers
from .masks.mask import Mask
from .masks.padded_band import PaddedBand
from .schedulers.scheduler import Scheduler
from .score_stream import ScoreStream, score_box, score_map
from .tensors import sequence_map
from .work import Work

_Spec = TypeVar("_Spec", bound=Attention)


def build(folder: str, part: Part, *arguments: Any) -> Any:
    return part_class(part, f"{__package__}.{folder}")(part, *arguments)


def mask_of(spec: Attention, transposed: bool) -> Mask:
    mask = build("masks", spec.mask, spec.problem, transposed)
    return PaddedBand(mask, spec.padding, transposed) if spec.padding else mask


class AttentionKernel(Kernel[_Spec]):
    helpers = 0
    """Warpgroups after the consumers, which have no rows."""

    def __init__(self, spec: _Spec, transposed: bool = False) -> None:
        """With `transposed`, rows are keys."""
        super().__init__(spec)
        self.tiling, self.warps = spec.tiling, 4 * spec.tiling.warpgroups
        self.mask = mask_of(spec, transposed)
        self.iterator: BlockIterator = build("iterators", spec.iterator, self.mask, self.tiling)
        self.scheduler: Scheduler = build(
            "schedulers", spec.scheduler, spec, self.iterator, transposed
        )
        self.transposed = transposed
        self.packed = spec.problem.query_bounds != 0

    def score_maps(self) -> Maps:
        return {"scores": score_map(self.spec, self.transposed)} if self.spec.score_bytes else {}

    def score_streams(self, arena: Arena, maps: Maps) -> list[Buffers]:
        """One or none. It takes the last of the large tiles."""
        if not self.spec.score_bytes:
            return []
        tile = arena.tiles(*score_box(self.spec, self.transposed), SCORE_STAGES)
        return [ScoreStream(arena, tile, maps["scores"], self.spec, self.transposed)]

    def work_queue(self, arena: Arena, slots: int, *unused: str) -> WorkQueue[Work]:
        """Padded sequences are never packed, so `padding` takes the place of an origin."""
        left_out = "row_origin" if self.spec.padding else "padding", *unused
        return WorkQueue(arena, Work, slots, left_out).add_readers(self.warps)

    def launch(self) -> Launch:
        return specialised_launch(self.spec.scheduler.ctas, self.tiling.warpgroups + self.helpers)

    def query_map(self, tensor: Heads, *box: Any) -> TensorMap:
        problem = self.spec.problem
        return sequence_map(tensor, problem, problem.queries, problem.heads, box)

    def key_map(self, tensor: Heads, *box: Any) -> TensorMap:
        problem = self.spec.problem
        return sequence_map(tensor, problem, problem.keys, problem.kv_heads, box)
