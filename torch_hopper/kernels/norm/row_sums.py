"""Sums over a row: by shuffles, then through shared memory, then across the cluster.

A reduce-scatter first gives each of a few lanes one sum, so a later step serves all sums at once.
Every thread adds the same numbers in the same order, so results repeat bitwise.
"""

import operator
from collections.abc import Sequence

from ...specs.norm.kernels import MAX_CLUSTER, MAX_THREADS
from ..common import cluster, ptx
from ..common.dsl import Float32, Int32, Value, Var, instruction, select, when
from ..common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ..common.shared import Arena
from .rows import RowPart

_MAX_SUMS, _MAX_WARPS = 4, MAX_THREADS // 32
_INBOX_OFFSET = 4 * _MAX_SUMS * _MAX_WARPS
_ROUND_BYTES = _INBOX_OFFSET + 4 * _MAX_SUMS * MAX_CLUSTER


class RowSums:
    def __init__(self, arena: Arena, part: RowPart) -> None:
        self._part, self._geometry = part, part.spec.geometry
        # Rounds alternate between two buffers, as no thread can get two rounds ahead of another.
        self._memory, self._buffer = arena.take(2 * _ROUND_BYTES), Var(Int32(0))
        self._arrivals = None
        if part.spec.wide:
            self._arrivals = PipelineState(Pipeline(arena, 2).add_producers())
            initialise_pipelines(arena)

    def totals(self, terms: Sequence[Value]) -> list[Value]:
        """For each of this thread's 1, 2 or 4 terms, its sum over the whole row."""
        part, threads, count = self._part, self._geometry.row_threads, len(terms)
        lane = part.thread & 31
        lane_sum = Var(_reduce_scatter(terms, lane))
        for distance in ptx.lane_distances(count, 32):
            with when(distance < part.spec.tiling.lanes or threads > distance):
                lane_sum.set(ptx.lanes_reduce(operator.add, lane_sum.get(), 2 * distance, distance))
        with when(part.spec.wide or threads > 32):
            self._buffer.set(self._buffer.get() ^ _ROUND_BYTES)
            entries = self._memory + self._buffer.get()
            entry = entries + 4 * ((part.thread >> 5) * count + lane)
            ptx.store("shared", entry, [lane_sum.get()], lane < count)
            instruction("bar.sync $0, $1;", part.row_in_cta + 1, threads)
            first = entries + 4 * count * part.row_in_cta * (threads >> 5)
            lane_sum.set(_gather(first, threads >> 5, count, lane))
            if self._arrivals:
                with when(self._geometry.cluster > 1):
                    self._exchange(self._arrivals, entries + _INBOX_OFFSET, lane_sum.get(), count)
                    lane_sum.set(
                        _gather(entries + _INBOX_OFFSET, self._geometry.cluster, count, lane)
                    )
        if count == 1:
            return [lane_sum.get()]
        return [ptx.shuffle(lane_sum.get(), (lane & -count) + index) for index in range(count)]

    def _exchange(self, arrivals: PipelineState, inbox: Value, value: Value, count: int) -> None:
        """Puts this CTA's sums into the inbox of every CTA, and waits for theirs."""
        ctas, thread = self._geometry.cluster, self._part.thread
        receiver, index = ptx.unsigned_divmod(thread, count)
        with when(thread == 0):
            arrivals.full.arrive_expecting(4 * count * ctas)
        with when(receiver < ctas):
            arrivals.full.send(value, inbox + 4 * (cluster.rank() * count + index), receiver)
        arrivals.wait_full()
        arrivals.advance()


def _reduce_scatter(terms: Sequence[Value], lane: Value) -> Value:
    """Of n neighbouring lanes with n terms each, the i-th gets the sum of their i-th terms."""
    for distance in ptx.lane_distances(1, len(terms)):
        is_odd = lane & distance != 0
        terms = [
            select(is_odd, odd, even) + ptx.shuffle(select(is_odd, even, odd), distance, "bfly")
            for even, odd in zip(terms[::2], terms[1::2], strict=True)
        ]
    return terms[0]


def _gather(first: Value, entries: Value, count: int, lane: Value) -> Value:
    """Adds up to 16 entries of `count` sums each. Lane i gets sum `i % count`."""
    words = 16 * count
    lane &= words - 1
    value, *more = (
        ptx.load("shared", first + 4 * lane, Float32, 1, lane + word < entries * count, 4 * word)[0]
        for word in range(0, words, 32)
    )
    return ptx.lanes_reduce(operator.add, sum(more, value), min(words, 32), count)
