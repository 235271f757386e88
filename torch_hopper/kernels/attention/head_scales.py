"""The scales of 8-bit inputs: one for each sequence and K/V head, known only on the device."""

from ...specs.attention.kernels import HeadScales
from ..common import ptx
from ..common.dsl import Float32, Value, Var, maximum
from .forward_steps import ForwardSteps
from .work import Work


def head_scale(scales: HeadScales, work: Work) -> Value:
    index = maximum(work.sequence, 0) * scales.batch_stride + work.kv_head * scales.head_stride
    address = ptx.advanced(scales.address, (index, 4))
    return ptx.load_over("global", address, [Float32(1)], scales.address != 0)[0]


def _magnitude(scale: Value) -> Value:
    return ptx.fmax(ptx.fabs(scale), 1e-30)


class HeadScaledSteps(ForwardSteps):
    """The softmax gets the magnitude of a tile's scale. Its sign is left to the subclass."""

    def signed_scale(self, work: Work) -> Value:
        raise NotImplementedError

    def run(self) -> None:
        self.tile_scale = Var(Float32(1))
        super().run()

    def open_tile(self) -> None:
        super().open_tile()
        self.tile_scale.set(self.signed_scale(self.queue.read(self.slot.get())))

    def scale_of(self, work: Work) -> Value:
        return _magnitude(self.signed_scale(work))

    def open_scale(self) -> Value:
        return _magnitude(self.tile_scale.get())
