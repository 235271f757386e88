"""Writes a tile's finished rows: by TMA where shared memory has room to stage them."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import cute
from cutlass.experimental.cuda import TensorMap

from ...specs.attention import CHUNK_ROWS, Problem
from ..common.control import Value
from ..common.epilogue import Panel, PanelWriter, RowWriter
from ..common.launch import Strided
from ..common.shared import Arena, panel_columns
from .loading import coordinates, sequence_map
from .work import Work


class Output(NamedTuple):
    tensor_map: TensorMap | None
    memory: Strided
    width: Value


def output_map(tensor: cute.Tensor, problem: Problem, columns: int) -> TensorMap:
    return sequence_map(tensor, problem, CHUNK_ROWS, columns)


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
            place = work.row + CHUNK_ROWS * warp, work.row_origin, work.rows
            outer = coordinates(work, work.head, place, self._packed)
            panels = []
            for output, words in results:
                count = panel_columns(4 * len(words)) // 4
                for first in range(0, len(words), count):
                    panels.append(
                        Panel(output.tensor_map, [4 * first, *outer], words[first : first + count])
                    )
            self._panels.write_panels(warp, len(panels), iter(panels))
        elif self._rows:
            for output, words in results:
                self._rows.write(warp, words, work.targets(output.memory, warp), output.width)
