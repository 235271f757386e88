"""Finds the states at the boundaries of a split sequence, one after the other, in fp32.

A segment turns S^T into S^T M + B, and each result replaces its B. A CTA takes eight value channels
of one head, and a thread one key channel. The CTA of a sequence's first boundary does all of them.
"""

from ....specs.mixers.delta_rule import MAX_HEAD_DIM, DeltaCombine
from ...common import ptx
from ...common.dsl import Float32, Value, cta_index, loop, select, thread_index, when
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.shared import Arena
from ...common.wgmma import Registers
from . import chunks

_VALUES, _LOADS = 8, 32
_SHARED_BYTES = 4 * _VALUES * MAX_HEAD_DIM


class Combine(Kernel[DeltaCombine]):
    def launch(self) -> Launch:
        problem, segments = self.spec.problem, self.spec.segments
        states = segments.directions * segments.boundaries * problem.heads
        threads = (problem.key_width + 31) & -32
        ctas = states * ptx.ceil_div(problem.value_width, _VALUES)
        return Launch(ctas, threads, _SHARED_BYTES, max_threads=MAX_HEAD_DIM)

    def run(self, maps: Maps) -> None:
        problem, segments, states = self.spec.problem, self.spec.segments, self.spec.states
        self._shared, key = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES), thread_index()
        rest, part = ptx.unsigned_divmod(cta_index(), ptx.ceil_div(problem.value_width, _VALUES))
        rest, head = ptx.unsigned_divmod(rest, problem.heads)
        direction, slot = ptx.unsigned_divmod(rest, segments.boundaries)
        exists, first_value, pitch = key < problem.key_width, _VALUES * part, 4 * problem.key_width
        await_earlier_kernels()
        span, index = chunks.boundary_slots(problem, segments).locate(slot)
        boundaries = select(index == 1, chunks.Segment.of(span, index, segments).count - 1, 0)
        with when(boundaries > 0):
            given = select(direction == 0, states.first, states.grad_last)
            given = chunks.state_address(problem, given, span.index, head)
            state = Registers(_VALUES, Float32(0))
            address = ptx.advanced(given, (key * problem.value_width + first_value, 4))
            state.set(_load_vectors("global", address, exists & (given != 0)))
            for step in loop(0, boundaries):
                boundary = slot + select(direction == 0, step, boundaries - 1 - step)
                column = chunks.summary_address(problem, segments, direction, boundary, head)
                column = ptx.advanced(column, (key, 4))
                places = [ptx.advanced(column, (first_value + i, pitch)) for i in range(_VALUES)]
                self._share(state.get())
                state.set(ptx.load("global", at, Float32, guard=exists)[0] for at in places)
                self._add_product(state, ptx.advanced(column, (problem.value_width, pitch)), exists)
                for at, value in zip(places, state.get(), strict=True):
                    ptx.store("global", at, [value], exists)

    def _share(self, values: list[Value]) -> None:
        ptx.sync_threads()
        address = self._shared + 4 * _VALUES * thread_index()
        for first in range(0, _VALUES, 4):
            ptx.store("shared", address, values[first : first + 4], offset=4 * first)
        ptx.sync_threads()

    def _add_product(self, total: Registers, column: Value, exists: Value) -> None:
        """Of the shared state and this thread's column of M."""
        width = self.spec.problem.key_width
        for first in loop(0, width, _LOADS):
            keys = [first + index for index in range(_LOADS)]
            places = [(ptx.advanced(column, (key, 4 * width)), key < width) for key in keys]
            weights = [ptx.load("global", at, Float32, 1, exists & has)[0] for at, has in places]
            for key, weight in zip(keys, weights, strict=True):
                values = _load_vectors("shared", self._shared + 4 * _VALUES * key, key < width)
                total.set(list(map(ptx.fma, values, [weight] * _VALUES, total.get())))


def _load_vectors(space: str, address: Value, guard: Value) -> list[Value]:
    offsets = range(0, 4 * _VALUES, 16)
    return [x for offset in offsets for x in ptx.load(space, address, Float32, 4, guard, offset)]
