"""What a loader can do."""

from collections.abc import Sequence
from typing import TypeVar

from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common import ptx
from ...common.dsl import Value, when
from ...common.kernel import Maps
from ...common.pipeline import Barrier, PipelineState
from ...common.shared import Tile
from ..part import GemmPart
from ..stages import Stages, operand_tile
from ..work import Work

Declared = TypeVar("Declared", bound=parts.Loader)


class Loader(GemmPart[Declared]):
    expected_bytes: Value = 0
    """What `load` counts on a stage's barrier."""

    def __init__(self, part: Declared, spec: Gemm, name: str) -> None:
        """`name` is "a" or "b"."""
        super().__init__(part, spec)
        self._name, (self._size, extent) = (
            name,
            {
                "a": (spec.problem.m, spec.tiling.rows),
                "b": (spec.problem.n, spec.staged_columns),
            }[name],
        )
        self._shape = operand_tile(0, extent, part, spec)

    def position(self, work: Work) -> Value:
        """Of a tile, along M or N."""
        return work.row if self._name == "a" else work.column

    def edge_maps(self) -> Maps:
        """What it needs beyond `tensor_maps`, if it gets to `begin` its tiles."""
        return {}

    def begin(self, work: Work) -> None:
        """In the loaders' warp, before a tile's blocks."""

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        """From one thread of the loaders' warp."""


def kept(value: Value) -> Value:
    """The same in all lanes. The compiler would otherwise compute it again for every block."""
    return value if isinstance(value, int) else ptx.uniform(value + ptx.lane_index())


def load_stage(
    loaders: Sequence[Loader],
    maps: Maps,
    stages: Stages,
    state: PipelineState,
    work: Work,
    block: Value,
    size: Value = None,
) -> None:
    """One block of K of A and B."""
    tiles = stages.operands(state.wait_empty())
    with when(ptx.elected()):
        state.full.arrive_expecting(
            sum(loader.expected_bytes for loader in loaders) if size is None else size
        )
        for loader, tile in zip(loaders, tiles, strict=True):
            loader.load(maps, tile, work, block, state.full)
    state.advance()
