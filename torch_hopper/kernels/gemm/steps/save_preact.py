"""Stores an activation's input, for the backward."""

from ....specs.gemm import parts
from ...common.dsl import when
from ...common.kernel import Maps
from ..layout import Layout
from ..tile import OutputTile, describe_output
from .step import Step


class SavePreact(Step[parts.SavePreact]):
    is_lazy = True

    @property
    def _layout(self) -> Layout:
        return Layout(self.spec, is_operand=False, halves=self.spec.b.halves)

    def tensor_maps(self) -> Maps:
        return {"preact": describe_output(self.spec, self._layout, self.part.matrix)}

    def apply(self, tile: OutputTile) -> None:
        with when(self.part.matrix.address != 0):
            panels = tile.panels(tile.maps["preact"], self._layout)
            self.consumer.writer.write_panels(self.consumer.warp, tile.panel_count, panels)
