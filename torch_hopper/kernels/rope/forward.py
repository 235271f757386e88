"""RoPE (Su et al., "RoFormer", arXiv:2104.09864), after an optional RMSNorm of each head.

`lanes.py` shows how the work is divided. There is no shared memory, and no barrier.
"""

from ...specs.rope.kernels import LANE_ELEMENTS, THREADS, Rope
from ..common.dsl import Float32, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from .lanes import Lane, cta_count


class RopeKernel(Kernel[Rope]):
    def launch(self) -> Launch:
        return Launch(cta_count(self.spec), THREADS, ctas_per_sm=4)

    def run(self, maps: Maps) -> None:
        lane, values = Lane(self.spec), Registers(LANE_ELEMENTS, Float32(0))
        await_earlier_kernels()
        for head in lane.heads():
            source = lane.load(head, lane.group.source)
            values.set(source)
            with when(lane.normalises):
                weights, factor = lane.weights(), lane.norm_factor(source)
                values.set([x * factor * w for x, w in zip(source, weights, strict=True)])
            lane.store(head, lane.rotated(head, values.get(), self.spec.direction))
