"""Up to three matrices, one above the other, with a TMA descriptor for each."""

from dataclasses import replace

from ....specs.gemm import stacked
from ....specs.gemm.kernels import Gemm
from ....specs.gemm.parts import Matrix
from ...common.dsl import Int32, Value, select
from ...common.kernel import Maps
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ..work import Work
from .tma_loader import TmaLoader

_NAMES = "b", "second_b", "third_b"


class StackedLoader(TmaLoader):
    part: stacked.StackedLoader
    has_edge_map = False

    def __init__(self, part: stacked.StackedLoader, spec: Gemm, name: str, k_step: Value = 0):
        """Each matrix starts `k_step` further along K than the one above, with zeros elsewhere."""
        super().__init__(part, spec, name)
        self._k_step = k_step

    def tensor_maps(self) -> Maps:
        def described(matrix: Matrix, rows: Value) -> Value:
            problem = self.spec.problem._replace(**{"k" if self.part.transposed else "n": rows})
            spec = replace(self.spec, problem=problem)
            return TmaLoader(replace(self.part, matrix=matrix), spec, "b").tensor_maps()["b"]

        second, third, *rows = self.part.stack
        return dict(
            zip(_NAMES, map(described, (self.part.matrix, second, third), rows), strict=True)
        )

    def load(self, maps: Maps, tile: Tile, work: Work, block: Value, full: Barrier) -> None:
        stack, is_along_k = self.part.stack, self.part.transposed
        row = work.first_k + block * self.spec.block_k if is_along_k else work.column
        starts = Int32(0), stack.first_rows, stack.first_rows + stack.second_rows

        def chosen(first: Value, second: Value, third: Value) -> Value:
            return select(row < starts[1], first, select(row < starts[2], second, third))

        if is_along_k:
            work = work._replace(first_k=work.first_k - chosen(*starts))
        else:
            first_k = work.first_k - chosen(*map(Int32, range(3))) * self._k_step
            work = work._replace(column=row - chosen(*starts), first_k=first_k)
        super().load({"b": chosen(*(maps[name] for name in _NAMES))}, tile, work, block, full)
