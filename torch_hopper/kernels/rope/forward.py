"""RoPE (Su et al., "RoFormer", arXiv:2104.09864), after an optional RMSNorm of each head.

`lanes.py` and `token_lanes.py` show how the work is divided.
"""

from ...specs.rope.kernels import LANE_ELEMENTS, Rope
from ..common import ptx
from ..common.dsl import Float32, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from .lanes import Lane, launch_of
from .token_lanes import TokenLane


class RopeKernel(Kernel[Rope]):
    def launch(self) -> Launch:
        spec = self.spec
        return launch_of(spec, 0, 1024 if spec.is_flat and not spec.has_full_tables else 768)

    def run(self, maps: Maps) -> None:
        spec, values = self.spec, Registers(LANE_ELEMENTS, Float32(0))
        lane = (TokenLane if spec.is_flat else Lane)(spec)
        await_earlier_kernels()
        for head, following in lane.heads():
            words, angles = lane.load(head, lane.group.source), []
            if not spec.is_flat:  # whose barrier needs more CTAs, and so fewer registers
                lane.prefetch(following)
                angles = lane.angles(head)
            source = ptx.unpack(words, spec.dtype)
            values.set(source)
            with when(lane.normalises):
                weights, factor = lane.weights(), lane.norm_factor(source)
                values.set([x * factor * w for x, w in zip(source, weights, strict=True)])
            lane.store(
                head, lane.rotated(angles or lane.angles(head), values.get(), spec.direction)
            )
