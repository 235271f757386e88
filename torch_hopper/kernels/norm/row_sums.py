"""Sums over a row: by shuffles, then through shared memory, then across the cluster.

Every thread adds the same numbers in the same order, so results repeat bitwise.
"""

import operator
from collections.abc import Sequence

from cutlass import Float32, Int32

from ...specs.norm import MAX_CLUSTER, MAX_THREADS, Geometry
from ..common import cluster, ptx
from ..common.control import Value, Var, when
from ..common.shared import Arena
from ..common.sync import Cursor, Ring, publish_barriers
from ..common.wgmma import Registers
from .rows import RowPart

_ENTRY_BYTES = 16  # up to four sums at a time
_ROUND_BYTES = _ENTRY_BYTES * (MAX_THREADS // 32 + MAX_CLUSTER)


class RowSums:
    def __init__(self, arena: Arena, part: RowPart, geometry: Geometry) -> None:
        self._part, self._geometry = part, geometry
        # Rounds alternate between two buffers, as no thread can get two rounds ahead of another.
        self._memory, self._round = arena.take(2 * _ROUND_BYTES), Var(Int32(0))
        self._arrivals = None
        if part.spec.wide:
            self._arrivals = Cursor(Ring(arena, 2, 1, 1))
            publish_barriers(clustered=True)

    def total(self, *terms: Sequence[Value]) -> list[Value]:
        """For each list of this thread's terms, its sum over the whole row."""
        threads = self._geometry.row_threads
        sums = Registers(len(terms), Float32(0))
        sums.set([ptx.tree_reduce(operator.add, own) for own in terms])
        for distance in (1, 2, 4, 8, 16):
            with when(threads > distance):
                sums.set([value + ptx.shuffle(value, distance, "bfly") for value in sums.get()])
        with when(threads > 32):
            entries = self._memory + (self._round.get() & 1) * _ROUND_BYTES
            self._round.add(1)
            own = entries + (ptx.thread_index() >> 5) * _ENTRY_BYTES
            ptx.store("shared", own, sums.get(), ptx.lane_index() == 0)
            ptx.instruction("bar.sync $0, $1;", self._part.row_in_block + 1, threads)
            first = entries + self._part.row_in_block * (threads >> 5) * _ENTRY_BYTES
            sums.set(_gather(first, threads >> 5, len(terms)))
            if self._arrivals:
                with when(self._geometry.cluster > 1):
                    inbox = entries + _ENTRY_BYTES * (MAX_THREADS // 32)
                    sums.set(self._across_cluster(self._arrivals, inbox, sums.get()))
        return sums.get()

    def _across_cluster(self, arrivals: Cursor, inbox: Value, sums: list[Value]) -> list[Value]:
        blocks, thread = self._geometry.cluster, ptx.thread_index()
        with when(thread == 0):
            arrivals.full.arrive_expecting(4 * len(sums) * blocks)
        with when(thread < blocks):
            suffix, sources = ptx.vector_operand(2, len(sums))
            ptx.instruction(
                f"st.async.shared::cluster.mbarrier::complete_tx::bytes{suffix}"
                f" [$0], {sources}, [$1];",
                cluster.in_block(inbox + cluster.rank() * _ENTRY_BYTES, thread),
                cluster.in_block(arrivals.full.address, thread),
                *sums,
            )
        arrivals.wait_full()
        arrivals.advance()
        return _gather(inbox, blocks, len(sums))


def _gather(first: Value, entries: Value, count: int) -> list[Value]:
    """Add up to 16 entries."""
    entry = ptx.lane_index() & 15
    values = ptx.load("shared", first + entry * _ENTRY_BYTES, Float32, count, entry < entries)
    return [ptx.lanes_reduce(operator.add, value, 16) for value in values]
