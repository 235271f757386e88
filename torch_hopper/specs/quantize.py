"""Quantisation kernels."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from .base import FLOAT8, FLOATS, Long, Spec

LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
SMALLEST_SCALE = 2.0**-60
"""For blocks of zeros. The product of two is still a normal number."""


class Side(NamedTuple):
    """The data as it lies, or transposed, with one scale for each of its rows or blocks."""

    data: Long = 0
    stride: Long = 0
    scales: Long = 0
    scale_stride: int = 0
    scale_block_stride: int = 0
    peaks: Long = 0
    """The largest magnitudes, for scales that span more than a tile."""


@dataclass(frozen=True)
class Quantize(Spec):
    kind = "quantize"
    family = "quantize"
    kernel = "tiles:Tiles"
    choices = MappingProxyType({"dtype": FLOATS, "out_dtype": (*FLOAT8, "int8", "none")})

    dtype: str
    out_dtype: str
    """"none" only finds the peaks."""
    has_peaks: bool = False
    """Whether an earlier launch has found them."""
