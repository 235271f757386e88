"""RoPE (Su et al., "RoFormer", arXiv:2104.09864), after an optional RMSNorm of each head.

`lanes.py` and `token_lanes.py` show how the work is divided.
"""

from ...specs.rope.kernels import LANE_ELEMENTS, Rope
from ..common.dsl import Float32, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from .lanes import Lane, launch_of
from .token_lanes import TokenLane


class RopeKernel(Kernel[Rope]):
    def launch(self) -> Launch:
        return launch_of(self.spec, 0, 768 if self.spec.has_full_tables else 1024)

    def run(self, maps: Maps) -> None:
        lane = (TokenLane if self.spec.is_flat else Lane)(self.spec)
        values = Registers(LANE_ELEMENTS, Float32(0))
        await_earlier_kernels()
        for head in lane.heads():
            source = lane.load(head, lane.group.source)
            values.set(source)
            with when(lane.normalises):
                weights, factor = lane.weights(), lane.norm_factor(source)
                values.set([x * factor * w for x, w in zip(source, weights, strict=True)])
            lane.store(head, lane.rotated(head, values.get(), self.spec.direction))
