"""Where a strip lies, and how the warps of a CTA pass its tiles on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....specs.mixers.mamba2 import GRADIENT_COLUMNS, STRIP, TERM_BYTES, Problem
from ...common import ptx, tma
from ...common.dsl import TensorMap, Value, either, loop, set_register_limit, when
from ...common.kernel import await_earlier_kernels
from ...common.pipeline import Pipeline, PipelineState
from ...common.shared import Tile
from ..staging import Target

Loads = Sequence[tuple[Tile, Target]]


def head_strips(problem: Problem) -> Value:
    return ptx.ceil_div(problem.head_width, STRIP)


def group_strips(problem: Problem) -> Value:
    return ptx.unsigned_divmod(problem.heads, problem.groups)[0] * head_strips(problem)


def state_parts(problem: Problem) -> Value:
    return ptx.ceil_div(problem.state_width, GRADIENT_COLUMNS)


class Strip(NamedTuple):
    head: Value
    channel: Value
    """Its first."""

    @classmethod
    def numbered(cls, problem: Problem, index: Value) -> "Strip":
        head, part = ptx.unsigned_divmod(index, head_strips(problem))
        return cls(head, STRIP * part)


def terms_address(problem: Problem, terms: Value, slot: Value, strip: Value, part: Value) -> Value:
    strip_bytes = state_parts(problem) * TERM_BYTES
    chunk_bytes = problem.heads * head_strips(problem) * strip_bytes
    return ptx.advanced(terms, (slot, chunk_bytes), (strip, strip_bytes), (part, TERM_BYTES))


def states_map(problem: Problem, address: Value, slots: Value) -> TensorMap:
    """On the host: of the 16-bit states that enter the chunks."""
    columns, rows = problem.state_width, problem.head_width
    extents, strides = [columns, rows, slots * problem.heads], [2 * columns, 2 * columns * rows]
    return tma.tile_map(address, extents, strides, STRIP, 64)


def run_warps(
    producer: Callable[[Value], None], consumer: Callable[[Value], None], warpgroups: int
) -> None:
    """As `run_roles`, but all four warps of the first warpgroup have one role."""
    await_earlier_kernels()
    warp = ptx.warp_index()

    def run(role: Callable[[Value], None], index: Value, registers: int) -> None:
        if warpgroups > 1:
            set_register_limit(registers, rises=role is consumer)
        role(index)

    either(warp < 4, lambda: run(producer, warp, 40), lambda: run(consumer, warp - 4, 232))


class Producer:
    """Each stage has a warp of its own, so their waits for dt overlap. It arrives twice."""

    def __init__(self, pipeline: Pipeline, warp: Value) -> None:
        self._stages, self._position, self.stage = pipeline.stages, PipelineState(pipeline), warp

    def steps(self, count: Value) -> Iterator[Value]:
        self._position.advance(self.stage)
        with when(self.stage < self._stages):
            for step in loop(self.stage, count, self._stages):
                yield step
                self._position.advance(self._stages)

    @contextmanager
    def filling(self, loads: Loads) -> Iterator[None]:
        """Around this warp's own stores to the stage."""
        self._position.wait_empty()
        full = self._position.full
        with when(ptx.elected()):
            full.arrive_expecting(sum(tile.size for tile, _ in loads))
            for tile, (descriptor, outer, column) in loads:
                tma.load_tile(descriptor, tile, outer, full, column)
        yield
        ptx.sync_warp()
        full.arrive()
