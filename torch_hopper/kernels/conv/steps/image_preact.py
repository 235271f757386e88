"""Stores an activation's input in an image, for the backward."""

from ....specs.conv import parts
from ...gemm.steps.save_preact import SavePreact
from ..layout import ImageLayout


class ImagePreact(SavePreact):
    part: parts.ImagePreact

    @property
    def _layout(self) -> ImageLayout:
        return ImageLayout(self.spec, self.part.image)
