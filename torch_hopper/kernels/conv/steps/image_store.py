"""Stores a tile in an image. A warp's 16 rows are a quarter of a box."""

from ....specs.conv import parts
from ...gemm.steps.store import Store
from ..layout import ImageLayout


class ImageStore(Store):
    part: parts.ImageStore

    @property
    def _layout(self) -> ImageLayout:
        return ImageLayout(self.spec, self.part.image)
