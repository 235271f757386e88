"""Adds the product of two thin matrices, as further blocks of K that the main loop takes."""

from dataclasses import replace

from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common import ptx
from ...common.dsl import Value, loop
from ...common.kernel import Maps
from ...common.pipeline import PipelineState
from ..loaders.gated_loader import GatedLoader
from ..loaders.loader import load_stage
from ..loaders.paired_loader import PairedLoader
from ..loaders.tma_loader import TmaLoader
from ..tile import OutputTile
from ..work import Work
from .step import Step

_PREFIX = "thin_"


class _Diagonal(PairedLoader):
    """Each half has its own part of K, and reads zeros in the other's."""

    def place(self, work: Work, block: Value, half: int, row: Value) -> tuple[Value, list[Value]]:
        first_k = work.first_k - half * self.spec.problem.k
        return super().place(work._replace(first_k=first_k), block, half, row)


class LowRank(Step[parts.LowRank]):
    def __init__(self, part: parts.LowRank, spec: Gemm) -> None:
        super().__init__(part, spec)
        right, self._k = self.right_operand()
        self._loaders = TmaLoader(replace(spec.a, matrix=part.a), self.with_k(self._k), "a"), right

    def with_k(self, k: Value) -> Gemm:
        return replace(self.spec, problem=self.spec.problem._replace(k=k))

    def right_operand(self) -> tuple[TmaLoader, Value]:
        """Its loader, and the K of the whole product."""
        part, spec = self.part, self.with_k(self.part.rank)
        b = replace(spec.b, matrix=part.b)
        if isinstance(b, parts.PairedLoader):
            return _Diagonal(replace(b, second=part.second), spec, "b"), 2 * part.rank
        return (GatedLoader if b.halves > 1 else TmaLoader)(b, spec, "b"), part.rank

    def tensor_maps(self) -> Maps:
        return {
            _PREFIX + name: x
            for loader in self._loaders
            for name, x in loader.tensor_maps().items()
        }

    def blocks(self, work: Work) -> Value:
        return ptx.ceil_div(self._k, self.spec.block_k) * work.takes_addends

    stages = blocks

    def load(self, state: PipelineState, work: Work) -> None:
        names = (name for name in self.cta.maps if name.startswith(_PREFIX))
        maps = {name.removeprefix(_PREFIX): self.cta.maps[name] for name in names}
        for block in loop(0, self.blocks(work)):
            load_stage(self._loaders, maps, self.cta.stages, state, work._replace(first_k=0), block)

    def apply(self, tile: OutputTile) -> None:
        pass
