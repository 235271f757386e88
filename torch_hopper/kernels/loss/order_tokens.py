"""Puts the tokens that count first, in their order. The ignored ones fill the end, backwards.

One CTA takes 1,024 tokens at a time: it is short beside the GEMMs, and needs no second kernel.
"""

import operator

from ...specs.loss.kernels import OrderTokens
from ..common import ptx
from ..common.dsl import Int32, Int64, Var, loop, select, thread_index
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena

_THREADS, _SHARED_BYTES = 1024, 128


class OrderTokensKernel(Kernel[OrderTokens]):
    def launch(self) -> Launch:
        return Launch(1, _THREADS, _SHARED_BYTES)

    def run(self, maps: Maps) -> None:
        spec, lane, warp = self.spec, ptx.lane_index(), ptx.warp_index()
        memory, counted = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES), Var(Int32(0))
        await_earlier_kernels()
        for first in loop(0, spec.tokens, _THREADS):
            token, is_long = first + thread_index(), spec.is_long != 0
            address, exists = (
                ptx.advanced(spec.targets, (token, 4 + 4 * spec.is_long)),
                token < spec.tokens,
            )
            low = ptx.load("global", address, Int32, 1, exists)[0]
            high = ptx.load_over("global", address, [low >> 31], exists & is_long, 4)[0]
            target = Int64(high) << 32 | Int64(low) & 0xFFFFFFFF
            counts = exists & (target != spec.ignore_index)
            votes = ptx.ballot(counts)
            ptx.sync_threads()
            ptx.store("shared", memory + 4 * warp, [ptx.population_count(votes)], lane == 0)
            ptx.sync_threads()
            of_warp = ptx.load("shared", memory + 4 * lane, Int32)[0]
            before = ptx.lanes_reduce(operator.add, select(lane < warp, of_warp, 0), 32)
            before += counted.get() + ptx.population_count(votes & ~ptx.shift_left(-1, lane))
            counted.add(ptx.lanes_reduce(operator.add, of_warp, 32))
            place = 4 * Int64(select(counts, before, spec.tokens - 1 - (token - before)))
            column = select((target >= 0) & (target < Int64(spec.vocabulary)), low, -1)
            ptx.store("global", spec.order + place, [token], exists)
            ptx.store("global", spec.columns + place, [column], exists)
        ptx.store("global", spec.count, [counted.get()], thread_index() == 0)
