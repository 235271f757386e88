"""Reads a kernel's register count and spills from its cubin, which is an ELF file."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CUDA_INFO_SECTION = 0x70000000
_SIZED_FORMAT = 4
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F


class Resources(NamedTuple):
    registers: int
    """At launch. A warp-specialised kernel then moves them from its producers to its consumers."""
    spilled_bytes: int


def read(cubin: Path) -> Resources:
    attributes = list(_attributes(cubin.read_bytes()))

    def largest(wanted: int) -> int:
        return max(struct.unpack("<4xI", value)[0] for key, value in attributes if key == wanted)

    return Resources(largest(_REGISTER_COUNT), largest(_FRAME_SIZE))


def _attributes(image: bytes) -> Iterator[tuple[int, bytes]]:
    table, entry_size, entries = struct.unpack_from("<40xQ10xHH", image)
    for entry in range(table, table + entries * entry_size, entry_size):
        kind, position, size = struct.unpack_from("<4xI16xQQ", image, entry)
        end = position + size
        while kind == _CUDA_INFO_SECTION and position < end:
            form, key, length = struct.unpack_from("<BBH", image, position)
            position += 4
            if form == _SIZED_FORMAT:
                yield key, image[position : position + length]
                position += length
