"""Multiplies by `alpha`."""

from ....specs import gemm_parts
from ...common.dsl import when
from ..tile import OutputTile
from .step import Step


class Scale(Step[gemm_parts.Scale]):
    def apply(self, tile: OutputTile) -> None:
        with when(self.part.alpha != 1.0):
            tile.update(lambda value: value * self.part.alpha)
