"""How TMA finds a box of pixels in an image."""

from collections.abc import Sequence
from typing import Any

from ...specs.conv.geometry import BOX, BOX_BITS, Boxes, Image, Radices
from ...specs.gemm.parts import Matrix
from ..common import ptx
from ..common.dsl import Int32, Int64, TensorMap, Value, minimum, select, tensor_map
from ..gemm.layout import Layout
from ..gemm.work import Work


def digits(index: Value, radices: Radices) -> list[Value]:
    """All four, the lowest first."""
    found = []
    for value, multiplier, shift in radices:
        product = ptx.compute("mul.wide.u32", Int64, Int32(index), multiplier)
        quotient = Int32(product >> Int64(shift))
        found.append(index - quotient * value)
        index = quotient
    return [*found, index]


def box_origin(boxes: Boxes, box: Value) -> list[Value]:
    return [at << bits for at, bits in zip(digits(box, boxes.counts), boxes.bits, strict=True)]


def image_map(
    address: Value,
    image: Image,
    boxes: Boxes,
    rows: int = BOX,
    stride: Sequence[Value] = (1, 1, 1),
    width: Value = None,
) -> TensorMap:
    """For moving so many of a box's pixels. `width` is a pixel's, in 16-bit units."""
    spans, steps, bits_left = [BOX], [1], Int32(rows.bit_length() - 1)
    for bits, step in zip(boxes.bits, (*stride, 1), strict=True):
        bits = minimum(bits, bits_left)
        bits_left -= bits
        steps.append(select(bits == 0, Int32(1), step))
        spans.append(steps[-1] << bits)
    extents = image.channels if width is None else width, *image.extents
    return tensor_map(address, extents, image.strides, spans, steps)


class ImageLayout(Layout):
    """Of an image that is like the output."""

    def __init__(self, spec: Any, image: Image) -> None:
        self._spec, self._boxes, self._image = spec, spec.boxes, image

    def describe(
        self, matrix: Matrix, dense: Value, strided: Value, box: tuple[int, int]
    ) -> TensorMap:
        # The descriptor of an absent image is never used, but needs an address.
        address = select(matrix.address != 0, matrix.address, self._spec.a.matrix.address)
        return image_map(address, self._image, self._boxes, min(box[0], BOX), width=dense)

    def coordinates(self, work: Work, strided: Value, half: Value = 0) -> list[Value]:
        origin, within = box_origin(self._boxes, strided >> BOX_BITS), Int32(strided & (BOX - 1))
        for dim, bits in enumerate(self._boxes.bits):
            origin[dim] += within & ((Int32(1) << bits) - 1)
            within >>= bits
        return origin
