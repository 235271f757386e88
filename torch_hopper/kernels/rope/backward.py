"""RoPE's backward, and that of the heads' RMSNorm before it. `lanes.py` shows the layout.

A thread sums the weight's gradient over its heads, and the CTA adds its threads' sums in shared
memory, in a fixed order.
"""

from ...specs.rope.kernels import LANE_ELEMENTS, THREADS, VECTOR, RopeNormBackward
from ..common import ptx
from ..common.dsl import Float32, Value, Var, loop, select, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers
from .lanes import Lane, launch_of
from .token_lanes import TokenLane

_SHARED_BYTES = 4 * THREADS * LANE_ELEMENTS


class RopeNormBackwardKernel(Kernel[RopeNormBackward]):
    def launch(self) -> Launch:
        return launch_of(self.spec, _SHARED_BYTES, 512)

    def run(self, maps: Maps) -> None:
        lane = (TokenLane if self.spec.is_flat else Lane)(self.spec)
        sums, values = (Registers(LANE_ELEMENTS, Float32(0)) for _ in range(2))
        await_earlier_kernels()
        for head, _ in lane.heads():
            inputs = (lane.group.unnormalised, lane.normalises), (lane.group.source, True)
            words = [lane.load(head, *rows) for rows in inputs]
            angles = lane.angles(head)  # requested before anything waits for the words
            source, grads = (ptx.unpack(each, self.spec.dtype) for each in words)
            grads = lane.rotated(angles, grads, -1.0)
            values.set(grads)
            with when(lane.normalises):
                # Without an epsilon, the zeros of a head past the end would give NaN.
                factor = select(head.exists, lane.norm_factor(source), 0.0)
                normalised = [x * factor for x in source]
                sums.set(list(map(ptx.fma, grads, normalised, sums.get())))
                weighted = [g * w for g, w in zip(grads, lane.weights(), strict=True)]
                along = -lane.mean_of_products(weighted, normalised)
                pairs = zip(normalised, weighted, strict=True)
                values.set([ptx.fma(x, along, grad) * factor for x, grad in pairs])
            lane.store(head, values.get())
        with when(lane.normalises):
            if isinstance(lane, TokenLane):
                lane.store_sums(sums.get())
            else:
                self._add_up(lane, sums.get())

    def _add_up(self, lane: Lane, sums: list[Value]) -> None:
        memory = Arena(size=_SHARED_BYTES).take(_SHARED_BYTES)
        width, pitch = self.spec.problem.width, 4 * LANE_ELEMENTS * lane.lanes
        for first in range(0, LANE_ELEMENTS, 4):
            entry = memory + lane.slot * pitch + 4 * lane.columns[first // VECTOR]
            ptx.store("shared", entry, sums[first : first + 4], offset=4 * (first % VECTOR))
        ptx.sync_threads()
        for first in loop(0, width, THREADS):
            column, total = first + thread_index(), Var(Float32(0))
            for slot in loop(0, lane.slots):
                address = memory + slot * pitch + 4 * column
                total.add(ptx.load("shared", address, Float32, guard=column < width)[0])
            target = ptx.advanced(lane.group.sums, (lane.cta, 4 * width), (column, 4))
            ptx.store("global", target, [total.get()], column < width)
