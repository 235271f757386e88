"""The pipeline of stages. A stage holds one block of K of both operands."""

from ...specs.gemm.kernels import Gemm, Raster
from ...specs.gemm.parts import Loader
from ..common import cluster
from ..common.dsl import Int32, Value, loop, select
from ..common.pipeline import Pipeline, PipelineState
from ..common.shared import Arena, Tile


def operand_tile(address: Value, lines: int, loader: Loader, spec: Gemm) -> Tile:
    units = spec.line_bytes(loader) // 2
    return Tile(address, units, lines) if loader.transposed else Tile(address, lines, units)


def place_in_cluster(raster: Raster) -> tuple[Value, Value]:
    """The row and the column of this CTA's tile. A cluster has 1, 2 or 4 of each."""
    return cluster.rank() & raster.cluster_rows - 1, cluster.rank() >> (raster.cluster_rows >> 1)


class Stages:
    def __init__(self, arena: Arena, spec: Gemm) -> None:
        self._spec, self.size = spec, sum(spec.operand_bytes)
        self.cluster_ctas = spec.raster.cluster_rows * spec.raster.cluster_columns
        self.memory = arena.take(spec.stages * self.size, 1024)
        self._unranked = arena.unranked(self.memory)
        self.pipeline = Pipeline(arena, spec.stages)

    def operands(self, stage: Value, for_wgmma: bool = False) -> tuple[Tile, Tile]:
        spec = self._spec
        address = (self._unranked if for_wgmma else self.memory) + stage * self.size
        a = operand_tile(address, spec.tiling.rows, spec.a, spec)
        return a, operand_tile(address + spec.operand_bytes[0], spec.staged_columns, spec.b, spec)

    def release(self, state: PipelineState, guard: Value = True) -> None:
        """To every CTA of the cluster, as each may write this one's stage."""
        state.empty.arrive_in_cluster(self.cluster_ctas, guard)
        state.advance(Int32(guard))

    def drain(self, state: PipelineState) -> None:
        """By the producer. The CTA must outlive its partner's releases."""
        for _ in loop(0, select(self.cluster_ctas > 1, Int32(self._spec.stages), 0)):
            state.wait_empty()
            state.advance()
