"""Where a strip lies, and how the warps of a CTA pass its tiles on."""

from collections.abc import Iterator
from typing import NamedTuple

from ....specs.mixers.mamba2 import GRADIENT_COLUMNS, STRIP, TERM_BYTES, Problem
from ...common import ptx, tma
from ...common.dsl import TensorMap, Value, Var, repeat_while
from ...common.pipeline import Pipeline, PipelineState

SAVED_DTYPE = "bfloat16"
"""Of the states that enter the chunks. They may lie outside the range of fp16."""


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


def states_map(problem: Problem, address: Value, slots: Value, rows: int = STRIP) -> TensorMap:
    """On the host: of the states that enter the chunks, for tiles of so many rows."""
    width, height = problem.state_width, problem.head_width
    extents, strides = [width, height, slots * problem.heads], [2 * width, 2 * width * height]
    return tma.tile_map(address, extents, strides, rows, 64)


class Producer:
    """Each stage has a warp of its own, so their waits for dt overlap. It arrives twice."""

    def __init__(self, pipeline: Pipeline, warp: Value) -> None:
        self._stages, self.position, self.stage = pipeline.stages, PipelineState(pipeline), warp
        self.position.advance(warp)
        self._next = Var(warp)

    def steps(self, count: Value) -> Iterator[Value]:
        """This warp's, of the pipeline's next `count`."""
        with repeat_while(lambda: (self._next.get() < count) & (self.stage < self._stages)):
            yield self._next.get()
            self.position.advance(self._stages)
            self._next.add(self._stages)
        self._next.add(-count)

    def finish_filling(self) -> None:
        """After this warp's own stores to the stage."""
        ptx.sync_warp()
        self.position.full.arrive()
