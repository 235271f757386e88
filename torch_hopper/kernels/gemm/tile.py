"""What a consumer warp holds: its place in the pipeline, and its rows of the current tile."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from ...specs.base import ITEM_BYTES
from ...specs.gemm.kernels import Gemm
from ..common import ptx
from ..common.dsl import Float32, Int32, Value
from ..common.kernel import Maps
from ..common.pipeline import PingPongBarrier, PipelineState
from ..common.shared import panel_columns
from ..common.wgmma import Registers
from ..common.writers import Panel, PanelWriter
from .layout import Layout
from .part import Cta
from .work import Work

Element = Callable[[list[Value], int], Value]
"""Takes a strip's accumulators and an index among them, and gives the value there."""


class Consumer:
    def __init__(self, spec: Gemm, cta: Cta, warp: Value, turns: PingPongBarrier) -> None:
        tiling, pipeline = spec.tiling, cta.stages.pipeline
        self.warp, self.turns = warp, turns
        self.read, self.released = PipelineState(pipeline), PipelineState(pipeline)
        self.first_strip = 0 if tiling.ping_pong else (warp >> 2) * tiling.strips
        self.rows = [64 * (self.first_strip + i) + 16 * (warp & 3) for i in range(tiling.strips)]
        """This warp's first row in each of its strips."""
        writer = PanelWriter.if_room(cta.arena, cta.warps)
        assert writer
        self.writer = writer
        self.can_hold_back = False
        """Whether results may wait in registers during the next tile."""
        self.deferred: list[Callable[[], None]] = []
        """Each runs a few blocks into every tile, and after the last one."""


def panel_width(spec: Gemm) -> int:
    """The columns of one box of the output."""
    return 32 if ITEM_BYTES[spec.out_dtype] == 4 else panel_columns(spec.tile_width)


def describe_output(spec: Gemm, layout: Layout, matrix: Value) -> Value:
    """The descriptor of a matrix that is like the output, and moves in a warp's panels."""
    units, problem = ITEM_BYTES[spec.out_dtype] // 2, spec.problem
    return layout.describe(matrix, problem.n * units, problem.m, (16, panel_width(spec) * units))


def thread_column(work: Work) -> Value:
    return work.column + 2 * (ptx.lane_index() & 3)


def column_pairs(
    spec: Gemm, addresses: list[Value], remaining: Value, dtype: str
) -> Iterator[list[Value]]:
    """Loads this thread's columns of a vector for each half, as they are asked for.

    The vector's length is padded to an even number. Past `remaining` columns, they are zeros.
    """
    size = ITEM_BYTES[dtype]
    for address, column in product(addresses, range(0, spec.tile_width, 8)):
        words = ptx.load("global", address, Int32, size // 2, remaining > column, size * column)
        yield ptx.unpack(words, dtype)


class OutputTile:
    """A warp's 16 rows of each strip, as the steps of the epilogue see them.

    A step changes `accumulators` at once, or wraps `element`, which is evaluated panel by panel
    while the earlier panels are already being stored.
    """

    def __init__(
        self, spec: Gemm, consumer: Consumer, work: Work, maps: Maps, accumulators: list[Registers]
    ) -> None:
        self._spec, self._rows, self.work, self.maps = spec, consumer.rows, work, maps
        self.accumulators, self.halves = accumulators, spec.b.halves
        self.element: Element = list.__getitem__
        if spec.out_dtype != "int32":
            self._replace(lambda values, index: Float32(values[index]))

    def settle(self) -> None:
        """Evaluates `element` into `accumulators`."""
        if self.element is not list.__getitem__:
            self._replace(self.element)

    def _replace(self, element: Element) -> None:
        strips, count = self.accumulators, self.halves * self._spec.tile_width // 2
        self.accumulators = [Registers(count, Float32(0)) for _ in strips]
        for new, values in zip(self.accumulators, map(Registers.get, strips), strict=True):
            new.set([element(values, index) for index in range(count)])
        self.element = list.__getitem__

    def update(self, change: Callable[[Value], Value]) -> None:
        for strip in self.accumulators:
            strip.set(list(map(change, strip.get())))

    def update_columns(self, combine: Callable, pairs: Iterable[list[Value]]) -> None:
        """Combines each value with that of its column, which `column_pairs` gives."""
        values = [strip.get() for strip in self.accumulators]
        for index, pair in zip(range(0, len(values[0]), 4), pairs, strict=True):
            for strip in values:
                strip[index : index + 4] = map(combine, strip[index : index + 4], pair * 2)
        for registers, combined in zip(self.accumulators, values, strict=True):
            registers.set(combined)

    @property
    def panel_count(self) -> int:
        return len(self._rows) * self.halves * self._spec.tile_width // panel_width(self._spec)

    def panels(self, descriptor: Value, layout: Layout) -> Iterator[Panel]:
        """Rounded to the output's dtype."""
        spec, work, width = self._spec, self.work, panel_width(self._spec)
        units = ITEM_BYTES[spec.out_dtype] // 2
        for strip, row in zip(self.accumulators, self._rows, strict=True):
            values = strip.get()
            for first in range(0, self.halves * spec.tile_width, width):
                half, column = divmod(first, spec.tile_width)
                words = [self.element(values, i) for i in range(first // 2, (first + width) // 2)]
                words = words if spec.out_dtype == "int32" else ptx.pack(words, spec.out_dtype)
                outer = layout.coordinates(work, work.row + row, half)
                yield Panel(descriptor, [(work.column + column) * units, *outer], words, units == 2)
