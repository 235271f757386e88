"""Writes an MMA's result from registers to global memory."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from . import ptx, tma
from .dsl import Int32, TensorMap, Value, instruction, when
from .shared import Arena, Tile

_SLOT_BYTES = 2048  # a warp's 16 rows of the widest panel


class Panel(NamedTuple):
    """A warp's part of one box of an output."""

    descriptor: TensorMap
    coordinates: Sequence[Value]
    words: Sequence[Value]
    is_32_bit: bool = False


class PanelWriter:
    """Each warp stages its 16 rows in its own slots, and TMA stores them while it goes on.

    The CTA must outlive those stores: end with `tma.wait_sources_read`.
    """

    def __init__(self, staging: Value, warp_bytes: int) -> None:
        self._staging, self.slots = staging, warp_bytes // _SLOT_BYTES

    @classmethod
    def if_room(cls, arena: Arena, warps: int) -> "PanelWriter | None":
        size = min(arena.free // 1024 * 1024 // (warps * _SLOT_BYTES), 4) * _SLOT_BYTES
        return cls(arena.take(warps * size, 1024), size) if size else None

    def slot(self, warp: Value, index: int) -> Value:
        assert index < self.slots
        return self._staging + warp * (self.slots * _SLOT_BYTES) + index * _SLOT_BYTES

    def write_panels(self, warp: Value, count: int, panels: Iterator[Panel]) -> None:
        """A generator of `panels` computes the later ones while the first are on their way."""
        batch = self.slots if count <= self.slots else max(self.slots // 2, 1)
        batches_staged = self.slots // batch
        for index in range(-(-count // batch)):
            slots = enumerate(islice(panels, batch), index % batches_staged * batch)
            staged = [(self.slot(warp, slot), panel) for slot, panel in slots]
            if index == 0 or index >= batches_staged:
                tma.wait_sources_read(batches_staged - 1 if index else 0)
                ptx.sync_warp()
            for address, panel in staged:
                tile = Tile(address, 16, 4 * len(panel.words))
                (tile.write_words if panel.is_32_bit else tile.write_operand)(panel.words)
            ptx.finish_shared_accesses()
            with when(ptx.elected()):
                for address, panel in staged:
                    tma.store_tile(panel.descriptor, address, panel.coordinates)
                tma.commit_stores()


class RowWriter:
    """Regroups 16-bit results through a scrap of shared memory, so that stores fill whole sectors.

    It needs no tile-sized buffer and no barrier, and clips at any row and at any eighth column.
    """

    def __init__(self, arena: Arena, warps: int) -> None:
        self._matrices = 4 if arena.free >= 512 * warps + 128 else 2
        self._scratch = arena.take(128 * self._matrices * warps, 128)

    def write(
        self, warp: Value, words: Sequence[Value], rows: Sequence[tuple[Value, Value]], width: Value
    ) -> None:
        """Store packed `words`.

        `rows` holds the thread's two rows as (address, whether it exists).
        """
        matrices, lane = self._matrices, ptx.lane_index()
        scratch = self._scratch + warp * (128 * matrices)

        def place(matrix: Value, row: Value) -> Value:
            # Rotating each matrix's rows avoids bank conflicts.
            return scratch + matrix * 128 + ((row + matrix * (8 // matrices)) & 7) * 16

        piece = (lane & 3) * (4 * matrices)  # bytes into the regrouped row
        target = place((lane >> 3) & (matrices - 1), lane & 7)
        source = place(piece >> 4, lane >> 2) + (piece & 15)
        operands = ptx.operand_list(1, matrices)
        regroup = f"stmatrix.sync.aligned.m8n8.x{matrices}.shared.b16 [$0], {{{operands}}};"
        for first in range(0, len(words) // 2, matrices):
            in_width = piece < 2 * width - 16 * first
            for row, (address, exists) in enumerate(rows):
                instruction(regroup, target, *words[row::2][first : first + matrices])
                ptx.sync_warp()
                values = ptx.load("shared", source, Int32, matrices)
                ptx.sync_warp()
                ptx.store("global", address + piece, values, exists & in_width, 16 * first)
