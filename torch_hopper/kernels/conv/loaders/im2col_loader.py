"""The input under each tap: the output's box, stretched by the stride and shifted by the tap."""

import operator

from ....specs.conv.geometry import BOX
from ...common.dsl import Value
from ...common.kernel import Maps
from ..layout import box_origin, digits, image_map
from .image_loader import ImageLoader


class Im2colLoader(ImageLoader):
    def tensor_maps(self) -> Maps:
        address, stride = self.part.matrix.address, self.window.stride
        return {self._name: image_map(address, self.part.image, self.boxes, stride=stride)}

    def of_box(self, box: Value) -> list[Value]:
        return [0, *map(operator.mul, box_origin(self.boxes, box), (*self.window.stride, 1))]

    def of_block(self, block: Value) -> list[Value]:
        channels, *tap = digits(block, self.window.counts)
        offsets = map(operator.mul, tap, self.window.dilation)
        return [channels * BOX, *map(operator.add, offsets, self.window.first), 0]
