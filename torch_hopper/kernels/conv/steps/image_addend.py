"""Adds an image, which passes through the stages box by box."""

from collections.abc import Callable

from ....specs.conv import parts
from ....specs.conv.geometry import BOX
from ...common.dsl import Value, loop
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
        for row in loop(0, panel.rows, BOX):
            super().load_panel(panel.from_row(row), work._replace(row=work.row + row), dense, full)

    def by_dtype(self, is_float32: Value, action: Callable[[str], None]) -> None:
        action(self.spec.a.dtype)
