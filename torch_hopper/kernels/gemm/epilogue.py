"""From a warp's finished sums to the output: scales, C, bias, activation, rounding."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, product

from cutlass import Boolean, Float32, Int32, Int64

from ...specs.base import HALVES, ITEM_BYTES
from ...specs.gemm import GATED, Fusion, Gemm, Matrix, Problem, Scales
from ..common import ptx
from ..common.control import Value, Var, either, select, when
from ..common.epilogue import Panel, PanelWriter
from ..common.wgmma import Registers, row_of
from .activations import activate
from .main_loop import MainLoop
from .maps import Maps, out_coordinates, out_panel
from .schedule import Work
from .stages import Stages


class HeldBack:
    """A tile's last panels wait in registers for their slots, while the next tile's sums start.

    All SMs finish their tiles together, so stores take much longer then than they do on average.
    """

    def __init__(self, spec: Gemm, writer: PanelWriter, warp: Value, tensor_map: Value) -> None:
        tiling, self._writer, self._warp, self._map = spec.tiling, writer, warp, tensor_map
        panels = tiling.strips * tiling.columns // (1 + spec.is_gated) // out_panel(spec)
        has_registers = not (tiling.ping_pong or spec.promotes or spec.grouping == "list")
        self.count = min(max(panels - writer.slots, 0), 2) if has_registers else 0
        self._is_32_bit, self._is_due = ITEM_BYTES[spec.out_dtype] == 4, Var(Boolean(False))
        self._panels = [
            (Registers(4, Int32(0)), Registers(16, Int32(0))) for _ in range(self.count)
        ]

    def keep(self, panels: Iterator[Panel]) -> None:
        for (coordinates, words), panel in zip(self._panels, panels, strict=True):
            coordinates.set(panel.coordinates)
            words.set(panel.words)
        self._is_due.set(True)

    def flush(self) -> None:
        if self.count:
            with when(self._is_due.get()):
                panels = (
                    Panel(self._map, at.get(), words.get(), self._is_32_bit)
                    for at, words in self._panels
                )
                self._writer.write_panels(self._warp, self.count, panels)


def by_dtype(spec: Gemm, is_float32: Value, action: Callable[[str], None]) -> None:
    """C and the bias are fp32, or else of the product's 16-bit type."""
    half = next((dtype for dtype in (spec.a_dtype, spec.out_dtype) if dtype in HALVES), None)
    if half:
        either(is_float32 != 0, partial(action, "float32"), partial(action, half))
    else:
        action("float32")


def _combine_columns(
    sums: list[Registers], pairs: Iterable[list[Value]], combine: Callable
) -> None:
    values = [strip.get() for strip in sums]
    for index, pair in zip(range(0, len(values[0]), 4), pairs, strict=True):
        for strip in values:
            strip[index : index + 4] = map(combine, strip[index : index + 4], pair * 2)
    for registers, combined in zip(sums, values, strict=True):
        registers.set(combined)


class Epilogue:
    def __init__(
        self, stages: Stages, main_loop: MainLoop, problem: Problem, fusion: Fusion, bias: Matrix
    ) -> None:
        self._stages, self._spec, self._main_loop = stages, stages.spec, main_loop
        self._problem, self._fusion, self._bias = problem, fusion, bias
        self._width = self._spec.tiling.columns // (1 + self._spec.is_gated)

    def _bias_address(self, work: Work, half: int, column: Value, size: Value) -> Value:
        """Under a gate, the bias of the second half is its second batch."""
        batch = Int64(work.batch + half) * self._bias.batch_stride
        return self._bias.address + batch + Int64(column) * Int64(size)

    def prefetch_bias(self, work: Work) -> None:
        column = work.column + 8 * ptx.lane_index()
        with when((self._bias.address != 0) & (work.split == 0) & (column < self._problem.n)):
            size = select(self._fusion.bias_is_float32 != 0, Int32(4), 2)
            for half in range(1 + self._spec.is_gated):
                ptx.instruction(
                    "prefetch.global.L1 [$0];", self._bias_address(work, half, column, size)
                )

    def scale(self, sums: list[Registers]) -> None:
        with when(self._fusion.alpha != 1.0):
            for strip in sums:
                strip.set([value * self._fusion.alpha for value in strip.get()])

    def load_row_scales(self, work: Work, rows: Scales, columns: Scales) -> list[list[Value]]:
        """Before the main loop, which hides their latency. They include a scalar scale of B."""

        def load(scales: Scales, index: Value) -> Value:
            return ptx.load(
                "global", scales.address + Int64(index) * Int64(scales.stride) * 4, Float32
            )[0]

        # Where each column has a scale, this load only brings the tile's into the L1.
        shared = load(columns, ptx.minimum(work.column + 8 * ptx.lane_index(), self._problem.n - 1))
        first = work.row + (ptx.lane_index() >> 2)
        return [
            [
                *(load(rows, ptx.minimum(first + row + i, self._problem.m - 1)) for i in (0, 8)),
                shared,
            ]
            for row in self._main_loop.rows
        ]

    def column_scales(self, work: Work, columns: Scales) -> Iterator[list[Value]]:
        """Loads them as they are asked for. They are zeros where B has one scale."""
        first = work.column + 2 * (ptx.lane_index() & 3)
        remaining = select(columns.stride != 0, self._problem.n - first, 0)
        return self._load_pairs([columns.address + Int64(first) * 4], remaining, "float32")

    def apply_scales(
        self,
        sums: list[Registers],
        rows: list[list[Value]],
        pairs: Iterable[list[Value]],
        varies: Value,
    ) -> None:
        """`pairs` are the column scales, which count if B's scale `varies`."""
        for strip, (*own, shared) in zip(sums, rows, strict=True):
            factors = [factor * select(varies, 1.0, shared) for factor in own]
            strip.set([value * factors[row_of(i)] for i, value in enumerate(strip.get())])
        with when(varies):
            _combine_columns(sums, pairs, operator.mul)

    def add_bias(self, sums: list[Registers], work: Work) -> None:
        def add(dtype: str) -> None:
            first = work.column + 2 * (ptx.lane_index() & 3)
            halves = range(1 + self._spec.is_gated)
            addresses = [
                self._bias_address(work, half, first, ITEM_BYTES[dtype]) for half in halves
            ]
            pairs = self._load_pairs(addresses, self._problem.n - first, dtype)
            _combine_columns(sums, pairs, operator.add)

        with when((self._bias.address != 0) & (work.split == 0)):
            by_dtype(self._spec, self._fusion.bias_is_float32, add)

    def _load_pairs(
        self, addresses: list[Value], remaining: Value, dtype: str
    ) -> Iterator[list[Value]]:
        """This thread's columns of a vector, whose length is padded to an even number."""
        size = ITEM_BYTES[dtype]
        for address, column in product(addresses, range(0, self._width, 8)):
            words = ptx.load("global", address, Int32, size // 2, remaining > column, size * column)
            yield ptx.unpack(words, dtype)

    def add_addend(self, sums: list[Registers], dtype: str) -> None:
        main_loop, values = self._main_loop, [strip.get() for strip in sums]
        for columns in self._stages.addend_layout(dtype):
            for column, tile in self._stages.addend_panels(main_loop.read.wait_full(), columns):
                for strip, row in zip(values, main_loop.rows, strict=True):
                    own = tile.from_row(row)
                    terms = ptx.unpack(
                        own.read_words() if dtype == "float32" else own.read_operand(), dtype
                    )
                    for index, term in enumerate(terms, column // 2):
                        strip[index] = ptx.fma(term, self._fusion.beta, strip[index])
            for registers, added in zip(sums, values, strict=True):
                registers.set(added)
                registers.pin()
            values = [strip.get() for strip in sums]
            main_loop.read.advance()
            ptx.sync_warp()
            self._stages.release(main_loop.released)

    def store(
        self,
        writer: PanelWriter,
        warp: Value,
        sums: list[Registers],
        work: Work,
        maps: Maps,
        saves: Value,
        held: HeldBack,
    ) -> None:
        """With `saves`, the activation's input is stored too."""
        spec, panel = self._spec, out_panel(self._spec)
        count, units = len(sums) * self._width // panel, ITEM_BYTES[spec.out_dtype] // 2

        def panels(
            tensor_map: Value, halves: int, results: Callable[[list[Value], int], Value]
        ) -> Iterator[Panel]:
            for strip, row in zip(sums, self._main_loop.rows, strict=True):
                values, outer = (
                    strip.get(),
                    out_coordinates(spec, work, row, self._stages.raster.splits),
                )
                for first in range(0, halves * self._width, panel):
                    half, column = divmod(first, self._width)
                    words = [results(values, i) for i in range(first // 2, (first + panel) // 2)]
                    words = words if spec.out_dtype == "int32" else ptx.pack(words, spec.out_dtype)
                    place = [(work.column + column) * units, outer[0], outer[1] + half, outer[2]]
                    yield Panel(tensor_map, place, words, is_32_bit=units == 2)

        if spec.activation != "none":
            halves = 1 + spec.is_gated
            with when(saves):
                writer.write_panels(
                    warp, halves * count, panels(maps.extra, halves, list.__getitem__)
                )
        results = panels(maps.out, 1, self._activated)
        writer.write_panels(warp, count - held.count, islice(results, count - held.count))
        held.keep(results)

    def _activated(self, values: list[Value], index: int) -> Value:
        name = self._spec.activation
        if name in GATED:
            return activate(GATED[name], values[index]) * values[index + self._width // 2]
        return values[index] if name == "none" else activate(name, values[index])
