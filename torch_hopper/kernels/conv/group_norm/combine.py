"""A kernel in which a team of warps takes one group of one image. Small teams share a CTA."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ....specs.conv.group_norm import COEFFICIENTS, Combining
from ...common import ptx
from ...common.dsl import Float32, Value, cta_index, loop, minimum, thread_index
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.shared import Arena
from ...common.wgmma import Registers

_LEAST_THREADS, _MOST_THREADS, _SHARED_BYTES = 256, 1024, 512
_Spec = TypeVar("_Spec", bound=Combining)


class CombineKernel(Kernel[_Spec]):
    @property
    def _terms(self) -> Value:
        return self.spec.sweep.chunks * self.spec.group_width

    @property
    def _threads(self) -> Value:
        return minimum((self._terms + 31) & -32, _MOST_THREADS)

    @property
    def _teams(self) -> Value:
        return ptx.ceil_div(_LEAST_THREADS, self._threads)

    def launch(self) -> Launch:
        ctas = ptx.ceil_div(self.spec.sweep.images * self.spec.groups, self._teams)
        return Launch(ctas, self._teams * self._threads, _SHARED_BYTES, max_threads=_MOST_THREADS)

    def run(self, maps: Maps) -> None:
        spec, (team, self._thread) = self.spec, ptx.unsigned_divmod(thread_index(), self._threads)
        # A team past the last group repeats that one.
        index = minimum(cta_index() * self._teams + team, spec.sweep.images * spec.groups - 1)
        self.image, group = ptx.unsigned_divmod(index, spec.groups)
        self.first_channel, self._arena = group * spec.group_width, Arena(size=_SHARED_BYTES)
        await_earlier_kernels()
        self.compute()

    def compute(self) -> None:
        raise NotImplementedError

    def means(self, count: int, terms_of: Callable[[Value, Value], Sequence[Value]]) -> list[Value]:
        """Over the group's elements. `terms_of` takes a chunk among all images', and a channel."""
        spec, sums, lane = self.spec, Registers(count, Float32(0)), ptx.lane_index()
        for index in loop(self._thread, self._terms, self._threads):
            chunk, within = ptx.unsigned_divmod(index, spec.group_width)
            terms = terms_of(self.image * spec.sweep.chunks + chunk, self.first_channel + within)
            sums.set(map(operator.add, sums.get(), terms))
        memory = self._arena.take(32 * 4 * count)
        of_warp = [ptx.lanes_reduce(operator.add, term, 32) for term in sums.get()]
        ptx.store("shared", memory + 4 * count * (thread_index() >> 5), of_warp, lane == 0)
        ptx.sync_threads()
        warp, is_warp = ((thread_index() - self._thread) >> 5) + lane, 32 * lane < self._threads
        of_warps = ptx.load("shared", memory + 4 * count * warp, Float32, count, is_warp)
        return [ptx.lanes_reduce(operator.add, term, 32) * spec.per_element for term in of_warps]

    def channels(self) -> Iterator[Value]:
        """A run-time loop over this thread's share of the group."""
        stop = self.first_channel + self.spec.group_width
        return loop(self.first_channel + self._thread, stop, self._threads)

    def entry(self, table: Value, row: Value, channel: Value) -> Value:
        return ptx.advanced(table, (row, 4 * self.spec.sweep.channels), (channel, 4))

    def coefficient_address(self, name: str, channel: Value) -> Value:
        row = self.image * len(COEFFICIENTS) + COEFFICIENTS.index(name)
        return self.entry(self.spec.coefficients, row, channel)
