"""Clears the rows past the last group."""

from ....specs.gemm import parts
from ...common.dsl import Float32, when
from ..tile import OutputTile
from .step import Step


class ZeroRest(Step[parts.ZeroRest]):
    def apply(self, tile: OutputTile) -> None:
        with when(tile.work.batch == self.spec.problem.batches):
            tile.update(lambda _: Float32(0))
