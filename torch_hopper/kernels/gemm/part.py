"""What the parts of a GEMM kernel have in common, and what they share in a CTA."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ...specs.base import ceil_div
from ...specs.gemm import parts
from ...specs.gemm.kernels import Gemm
from ..common.dsl import Value, map_address
from ..common.dynamic_scheduler import DynamicScheduler
from ..common.kernel import Maps
from ..common.queue import WorkQueue
from ..common.roles import Role
from ..common.shared import Arena
from .stages import Stages
from .work import Work

_FETCH_CYCLES = 5000
"""Enough to fetch a tile index, and to find its tile."""
Declared = TypeVar("Declared", bound=parts.GemmPart)


class Cta:
    def __init__(self, spec: Gemm, maps: Maps) -> None:
        self.maps = {name: map_address(descriptor) for name, descriptor in maps.items()}
        self.arena, self.warps = Arena(clustered=True), 4 * spec.tiling.warpgroups
        self.stages = Stages(self.arena, spec)
        self.queue = WorkQueue(self.arena, Work, slots=4)
        lead = ceil_div(_FETCH_CYCLES, max(spec.block_cycles, 256))
        self.dynamic_scheduler = DynamicScheduler(
            self.arena, spec.scheduler.tile_counter, lead, self.stages.cluster_ctas
        )
        self.producers: list[Role] = []
        """A part may add the role of a warp of its own."""
        self.epilogue_stages: list[Callable[[Work], Value]] = []
        """How many stages each step fills after a tile's operands. All producers pass them."""
        self.prefetches: list[Callable[[Work], None]] = []
        """Each brings a box that a tile's epilogue reads into the L2, from one thread.
        Only a block-scaled loop calls them."""


class GemmPart(Generic[Declared]):
    def __init__(self, part: Declared, spec: Gemm) -> None:
        """`part` holds its options and its run-time arguments."""
        self.part, self.spec = part, spec

    @property
    def is_busy(self) -> bool:
        """Whether it has a producer warp that needs more registers than those usually get."""
        return False

    def tensor_maps(self) -> Maps:
        """On the host. They come back in `cta.maps`."""
        return {}

    def join(self, cta: Cta) -> None:
        """In all threads. Here it takes shared memory, and registers with pipelines."""
        self.cta = cta
