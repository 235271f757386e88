"""Adds an image, which passes through the stages box by box."""

from ....specs.conv import parts
from ....specs.conv.geometry import BOX
from ...common.dsl import Value
from ...common.pipeline import Barrier
from ...common.shared import Tile
from ...gemm.steps.addend import Addend
from ...gemm.work import Work
from ..layout import ImageLayout


class ImageAddend(Addend):
    part: parts.ImageAddend

    @property
    def _layout(self) -> ImageLayout:
        return ImageLayout(self.spec, self.part.image)

    def load_panel(self, panel: Tile, work: Work, dense: Value, full: Barrier) -> None:
        for row in range(0, panel.rows, BOX):
            super().load_panel(panel.from_row(row), work._replace(row=work.row + row), dense, full)
