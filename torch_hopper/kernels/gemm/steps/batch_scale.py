"""Multiplies each batch by a factor of its own."""

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Float32, when
from ..tile import OutputTile
from ..work import Work
from .step import Step


class BatchScale(Step[parts.BatchScale]):
    def overlap(self, work: Work) -> None:
        address = ptx.advanced(self.part.factors, (work.batch, 4))
        (self._factor,) = ptx.load("global", address, Float32, guard=self.part.factors != 0)

    def apply(self, tile: OutputTile) -> None:
        with when(self.part.factors != 0):
            tile.update(lambda value: value * self._factor)
