"""A stable counting sort of the routes. Dropped ones go to one more bin.

Each warp counts its consecutive routes in a histogram of its own, in shared memory. Sums over the
bins, the CTAs and the warps turn the histograms into cursors, and a second walk places the routes.
No atomic decides an order, so results repeat.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...specs.experts.kernels import MAX_EXPERTS, SORT_WARPS, SortRoutes
from ..common import ptx
from ..common.dsl import Int32, Value, Var, cta_index, loop, minimum, select, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena

_THREADS, _LOADS = 32 * SORT_WARPS, 8
_HISTOGRAM_BYTES = 4 * (MAX_EXPERTS + 4)
_SHARED_BYTES = (SORT_WARPS + 1) * _HISTOGRAM_BYTES


class _Route(NamedTuple):
    index: Value
    exists: Value
    bin: Value
    rank: Value
    """What its warp's histogram held for its bin, plus the equal routes before it."""


class SortRoutesKernel(Kernel[SortRoutes]):
    def launch(self) -> Launch:
        return Launch(self.spec.ctas, _THREADS, _SHARED_BYTES)

    def run(self, maps: Maps) -> None:
        spec, routing, arena = self.spec, self.spec.routing, Arena(size=_SHARED_BYTES)
        self._histograms = arena.take(SORT_WARPS * _HISTOGRAM_BYTES)
        self._totals, self._bins = arena.take(_HISTOGRAM_BYTES), routing.experts + 1
        for bin, exists in self._thread_bins():
            for warp in range(SORT_WARPS):
                ptx.store(
                    "shared", self._histograms + 4 * bin, [0], exists, warp * _HISTOGRAM_BYTES
                )
        ptx.sync_threads()
        await_earlier_kernels()
        for _ in self._walk():
            pass
        ptx.sync_threads()
        self._add_counts()
        with when(spec.only_counts == 0):
            ptx.sync_threads()
            with when(ptx.warp_index() == 0):
                self._find_starts()
            ptx.sync_threads()
            for route in self._walk():
                self._place(route)

    def _thread_bins(self) -> Iterator[tuple[Value, Value]]:
        for first in loop(0, self._bins, _THREADS):
            yield first + thread_index(), first + thread_index() < self._bins

    def _walk(self) -> Iterator[_Route]:
        """Adds this warp's routes to its histogram, 32 at a time."""
        spec, routing, lane, warp = self.spec, self.spec.routing, ptx.lane_index(), ptx.warp_index()
        start, histogram = (
            (cta_index() * SORT_WARPS + warp) * spec.span,
            self._histograms + warp * _HISTOGRAM_BYTES,
        )
        for first in loop(start, minimum(start + spec.span, routing.slots), 32):
            index, exists = first + lane, first + lane < routing.slots
            address = ptx.advanced(spec.indices, (index, 4 + 4 * spec.is_long))
            low = ptx.load("global", address, Int32, 1, exists)[0]
            high = ptx.load("global", address, Int32, 1, exists & (spec.is_long != 0), 4)[0]
            bin = select((high == 0) & (low >= 0) & (low < routing.experts), low, routing.experts)
            equal = ptx.compute(
                "match.any.sync.b32", Int32, select(exists, bin, -1), -1, pure=False
            )
            before = ptx.population_count(equal & ~ptx.shift_left(-1, lane))
            held = ptx.load("shared", histogram + 4 * bin, Int32)[0]
            ptx.sync_warp()
            ptx.store(
                "shared",
                histogram + 4 * bin,
                [held + ptx.population_count(equal)],
                exists & (before == 0),
            )
            ptx.sync_warp()
            yield _Route(index, exists, bin, held + before)

    def _add_counts(self) -> None:
        """Each histogram becomes that of all earlier warps, and `_totals` that of all."""
        spec, cta = self.spec, cta_index()
        for bin, exists in self._thread_bins():
            with when(exists):
                counts, entry = ptx.advanced(spec.counts, (bin, 4)), self._histograms + 4 * bin
                earlier, others = Var(Int32(0)), Var(Int32(0))
                for first in loop(
                    0, select((spec.only_counts == 0) & (spec.ctas > 1), spec.ctas, 0), _LOADS
                ):
                    for other in (first + i for i in range(_LOADS)):
                        address = ptx.advanced(counts, (other, 4 * self._bins))
                        count = ptx.load("global", address, Int32, 1, other < spec.ctas)[0]
                        earlier.add(select(other < cta, count, 0))
                        others.add(select(other > cta, count, 0))
                cursor = earlier.get()
                for offset in range(0, SORT_WARPS * _HISTOGRAM_BYTES, _HISTOGRAM_BYTES):
                    count = ptx.load("shared", entry, Int32, offset=offset)[0]
                    ptx.store("shared", entry, [cursor], offset=offset)
                    cursor += count
                ptx.store("shared", self._totals + 4 * bin, [cursor + others.get()])
                ptx.store(
                    "global",
                    ptx.advanced(counts, (cta, 4 * self._bins)),
                    [cursor],
                    spec.only_counts != 0,
                )

    def _find_starts(self) -> None:
        """In one warp. Each total becomes the sum of those before it."""
        routing, lane, passed = self.spec.routing, ptx.lane_index(), Var(Int32(0))
        for first in loop(0, self._bins, 32):
            bin = first + lane
            total = ptx.load("shared", self._totals + 4 * bin, Int32, 1, bin < self._bins)[0]
            end = ptx.prefix_sum(total) + passed.get()
            passed.set(ptx.shuffle(end, 31))
            ptx.store("shared", self._totals + 4 * bin, [end - total], bin < self._bins)
            is_written = (bin < routing.experts) & (cta_index() == 0)
            ptx.store("global", ptx.advanced(routing.ends, (bin, 4)), [end], is_written)

    def _place(self, route: _Route) -> None:
        routing = self.spec.routing
        place = ptx.load("shared", self._totals + 4 * route.bin, Int32)[0] + route.rank
        for vector, index, value in (
            (routing.places, route.index, select(route.bin < routing.experts, place, -1)),
            (routing.routes, place, route.index),
            (routing.tokens, place, ptx.unsigned_divmod(route.index, routing.top)[0]),
        ):
            ptx.store("global", ptx.advanced(vector, (index, 4)), [value], route.exists)
