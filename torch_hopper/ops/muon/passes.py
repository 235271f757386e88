"""The optimizer's own ops, which take one pass each before and after `newton_schulz`."""

import torch
from torch import Tensor

from ...reference.gemm import widened
from ...runtime.checks import FLOATS, check_tensor, floats_on
from ...runtime.launching import ALIGNMENT, address, dtype_name, launch
from ...runtime.op import Call
from ...specs.muon import kernels as specs


def _vectors(weight: Tensor, *others: Tensor) -> int:
    """The weight's number of vectors, or 0 where PyTorch's elementwise ops must do the work."""
    vectors, rest = divmod(weight.numel() * weight.itemsize, ALIGNMENT)
    is_dense = all(x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 for x in (weight, *others))
    return vectors if is_dense and not rest else 0


class AdvanceMomentum(
    Call,
    schema="_advance_momentum_(Tensor(a!) buffer, Tensor(b!) update, Tensor grad, float momentum,"
    " bool nesterov) -> ()",
):
    def __init__(
        self, buffer: Tensor, update: Tensor, grad: Tensor, momentum: float, nesterov: bool
    ) -> None:
        self.buffer, self.update, self.grad, self.device = buffer, update, grad, buffer.device
        self.rate, self.lookahead = 1 - momentum, (1 - momentum) * nesterov
        check_tensor("a gradient", grad, self.device, floats_on(self.device, FLOATS), buffer.shape)
        check_tensor("a momentum buffer", buffer, self.device, (grad.dtype,))
        check_tensor("an update", update, self.device, (torch.bfloat16,), buffer.shape)

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        grad = widened(self.grad)
        buffer = widened(self.buffer).lerp(grad, self.rate)
        self.buffer.copy_(buffer)
        self.update.copy_(buffer.lerp(grad, self.lookahead))

    def launch(self) -> None:
        if not (vectors := _vectors(self.buffer, self.update, self.grad)):
            return self.reference()
        spec = specs.AdvanceMomentum(
            dtype_name(self.buffer.dtype),
            vectors=vectors,
            update=address(self.update),
            buffer=address(self.buffer),
            grad=address(self.grad),
            rate=self.rate,
            lookahead=self.lookahead,
        )
        return launch(spec, self.device)


class ApplyUpdate(
    Call,
    schema="_apply_update_(Tensor(a!) weight, Tensor update, Tensor lr, float decay, float ratio)"
    " -> ()",
):
    def __init__(
        self, weight: Tensor, update: Tensor, lr: Tensor, decay: float, ratio: float
    ) -> None:
        self.weight, self.update, self.lr, self.device = weight, update, lr, weight.device
        self.decay, self.ratio = decay, ratio
        check_tensor("a weight", weight, self.device, floats_on(self.device, FLOATS))
        check_tensor("an update", update, self.device, (torch.bfloat16,), weight.shape)
        check_tensor("lr", lr, self.device, (torch.float32,), ())

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        weight = widened(self.weight)
        step = self.decay * weight + self.ratio * self.update.to(weight.dtype)
        self.weight.copy_(weight - self.lr * step)

    def launch(self) -> None:
        if not (vectors := _vectors(self.weight, self.update)):
            return self.reference()
        spec = specs.ApplyUpdate(
            dtype_name(self.weight.dtype),
            vectors=vectors,
            update=address(self.update),
            weight=address(self.weight),
            lr=address(self.lr),
            decay=self.decay,
            ratio=self.ratio,
        )
        return launch(spec, self.device)
