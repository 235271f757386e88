"""Multiplies by `alpha`."""

from ....specs.gemm import parts
from ...common.dsl import when
from ..tile import OutputTile
from .step import Step


class Scale(Step[parts.Scale]):
    def apply(self, tile: OutputTile) -> None:
        with when(self.part.alpha != 1.0):
            tile.update(lambda value: value * self.part.alpha)
