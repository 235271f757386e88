"""The epilogue of a product whose sums are the gradient of an activation's output.

It gives the gradient of the activation's input, and computes the output again. Each warp takes one
panel at a time through its own slots: TMA brings the input, the results replace it, and TMA stores
them. The other warpgroup's sums hide the waits.
"""

from collections.abc import Sequence

from ...specs.gemm import Gemm
from ..common import ptx, tma
from ..common.control import Value, when
from ..common.epilogue import PanelWriter
from ..common.shared import Tile
from ..common.sync import Cursor, Ring, fence_async_proxy
from ..common.wgmma import Registers
from .activations import differentiate
from .maps import Maps, out_panel
from .schedule import Work


class Differentiation:
    def __init__(
        self,
        spec: Gemm,
        writer: PanelWriter,
        arrivals: Ring,
        maps: Maps,
        warp: Value,
        rows: list[Value],
    ) -> None:
        """`arrivals` is the warp's own, and `rows` are its first in each of its strips."""
        self._spec, self._maps, self._arrivals = spec, maps, Cursor(arrivals)
        self._width = out_panel(spec)
        self._tiles = [
            Tile(writer.slot(warp, part), 16, self._width) for part in range(spec.gradient_parts)
        ]
        self._panels = [
            (strip, row, column)
            for strip, row in enumerate(rows)
            for column in range(0, spec.tiling.columns, self._width)
        ]

    def _boxes(self, work: Work, panel: int) -> list[tuple[Tile, list[Value]]]:
        _, row, column = self._panels[panel]
        return [
            (tile, [work.column + column, work.row + row, part, 0])
            for part, tile in enumerate(self._tiles)
        ]

    def request(self, work: Work, panel: int = 0) -> None:
        inputs, full = self._boxes(work, panel)[:-1], self._arrivals.full
        tma.wait_sources_read()
        with when(ptx.elected()):
            full.arrive_expecting(sum(tile.size for tile, _ in inputs))
            for tile, (column, *outer) in inputs:
                tma.load_tile(self._maps.extra, tile, outer, full, column, policy=tma.EVICT_FIRST)

    def store(self, sums: list[Registers], work: Work) -> None:
        """The first panel must have been requested."""
        for panel, (strip, _, column) in enumerate(self._panels):
            if panel:
                self.request(work, panel)
            if panel + 1 < len(self._panels):
                with when(ptx.elected()):
                    for _, place in self._boxes(work, panel + 1)[:-1]:
                        tma.prefetch_box(self._maps.extra, place)
            self._arrivals.wait_full()
            self._arrivals.advance()
            self._replace(sums[strip].get()[column // 2 : (column + self._width) // 2])
            fence_async_proxy()
            ptx.sync_warp()
            with when(ptx.elected()):
                for tile, place in self._boxes(work, panel):
                    tma.store_tile(self._maps.out, tile.address, place)
                tma.commit_stores()

    def _replace(self, grads: Sequence[Value]) -> None:
        name, dtype = self._spec.gradient_of, self._spec.out_dtype
        for column in range(0, self._width, 16):
            inputs = (ptx.unpack(tile.read_block(column), dtype) for tile in self._tiles[:-1])
            elements = zip(grads[column // 2 : column // 2 + 8], *inputs, strict=True)
            results = zip(*(differentiate(name, *element) for element in elements), strict=True)
            for tile, values in zip(self._tiles, results, strict=True):
                tile.write_block(column, ptx.pack(values, dtype))
