"""Writes a product's result from registers to global memory."""

from collections.abc import Sequence

from cutlass import Int32

from . import ptx
from .control import Value
from .shared import Arena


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
        """Store packed `words`. `rows` holds the thread's two rows as (address, whether it exists)."""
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
                ptx.instruction(regroup, target, *words[row::2][first : first + matrices])
                ptx.sync_warp()
                values = ptx.load("shared", source, Int32, matrices)
                ptx.sync_warp()
                ptx.store("global", address + piece, values, exists & in_width, 16 * first)
