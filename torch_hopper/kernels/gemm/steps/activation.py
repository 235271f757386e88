"""Applies an activation. A gated one joins the tile's halves."""

from ....specs.gemm import parts
from ....specs.gemm.parts import GATED
from ...common.dsl import Value
from ..activations import activate
from ..tile import OutputTile
from .step import Step


class Activation(Step[parts.Activation]):
    is_lazy = True

    def apply(self, tile: OutputTile) -> None:
        name, before, half = self.part.name, tile.element, self.spec.tile_width // 2

        def activated(values: list[Value], index: int) -> Value:
            if name in GATED:
                return activate(GATED[name], before(values, index)) * before(values, index + half)
            return activate(name, before(values, index))

        tile.element, tile.halves = activated, 1
