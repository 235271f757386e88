"""Writes a tile's finished rows: by TMA where shared memory has room to stage them."""

from collections.abc import Sequence
from typing import NamedTuple

from ...specs.attention.kernels import CHUNK_ROWS, Heads
from ..common.dsl import Int64, TensorMap, Value
from ..common.shared import Arena, panel_columns
from ..common.writers import Panel, PanelWriter, RowWriter
from .tensors import Place, row_address
from .work import Work


class Output(NamedTuple):
    tensor: Heads
    descriptor: TensorMap | None = None
    """With a box of `CHUNK_ROWS`."""
    first_warp: Value = 0
    """Of those that write it."""

    def twins_half(self, warp: Value, columns: int) -> "Output":
        """The columns of one of two warpgroups that have the same rows."""
        first, tensor = (warp >> 2) * columns, self.tensor
        half = tensor._replace(
            address=tensor.address + Int64(2 * first), width=tensor.width - first
        )
        return Output(half, first_warp=warp & 4)

    def thread_rows(self, work: Work, warp: Value) -> list[tuple[Value, Value]]:
        """The address of each of the thread's rows, and whether that row exists."""
        return [
            (
                row_address(self.tensor, work.batch, work.row_origin + row, work.head),
                row < work.rows,
            )
            for row in work.thread_rows(warp - self.first_warp)
        ]


class Storer:
    def __init__(
        self,
        arena: Arena,
        warps: int,
        packed: Value,
        staged: bool,
        panels: PanelWriter | None = None,
    ) -> None:
        self._packed = packed
        self._panels = (panels or PanelWriter.if_room(arena, warps)) if staged else None
        self._rows = None if self._panels else RowWriter(arena, warps)

    def write(self, work: Work, warp: Value, results: Sequence[tuple[Output, list[Value]]]) -> None:
        if self._panels:
            position = work.row + CHUNK_ROWS * warp
            place = Place(work.batch, work.head, position, work.row_origin, work.rows)
            outer, panels = place.coordinates(self._packed), []
            for output, words in results:
                count = panel_columns(4 * len(words)) // 4
                for first in range(0, len(words), count):
                    panels.append(
                        Panel(output.descriptor, [4 * first, *outer], words[first : first + count])
                    )
            self._panels.write_panels(warp, len(panels), iter(panels))
        elif self._rows:
            for output, words in results:
                self._rows.write(warp, words, output.thread_rows(work, warp), output.tensor.width)
