"""The memory-bound passes before and after the Newton-Schulz iteration.

They follow Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
A thread takes one vector. There is no shared memory, and no barrier.
"""

from typing import TypeVar

from ...specs.base import ITEM_BYTES
from ...specs.muon.kernels import AdvanceMomentum, ApplyUpdate, WeightPass
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, cta_index, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels

_THREADS = 256
_Spec = TypeVar("_Spec", bound=WeightPass)


class _PassKernel(Kernel[_Spec]):
    def launch(self) -> Launch:
        return Launch(Int32((self.spec.vectors + (_THREADS - 1)) // _THREADS), _THREADS)

    def run(self, maps: Maps) -> None:
        self._index = Int64(cta_index()) * _THREADS + Int64(thread_index())
        await_earlier_kernels()
        with when(self._index < self.spec.vectors):
            self.compute()

    def compute(self) -> None:
        raise NotImplementedError

    def load(self, address: Value, dtype: str) -> list[Value]:
        words = 4 * ITEM_BYTES[dtype] // ITEM_BYTES[self.spec.dtype]
        vector = address + self._index * (4 * words)
        return ptx.unpack(ptx.load("global", vector, Int32, words), dtype)

    def store(self, address: Value, values: list[Value], dtype: str) -> None:
        words = ptx.pack(values, dtype)
        ptx.store("global", address + self._index * (4 * len(words)), words)


class AdvanceMomentumKernel(_PassKernel[AdvanceMomentum]):
    def compute(self) -> None:
        spec = self.spec
        buffer, grad = self.load(spec.buffer, spec.dtype), self.load(spec.grad, spec.dtype)

        def towards_grad(values: list[Value], share: Value) -> list[Value]:
            return [ptx.fma(share, g - x, x) for x, g in zip(values, grad, strict=True)]

        buffer = towards_grad(buffer, spec.rate)
        self.store(spec.buffer, buffer, spec.dtype)
        self.store(spec.update, towards_grad(buffer, spec.lookahead), "bfloat16")


class ApplyUpdateKernel(_PassKernel[ApplyUpdate]):
    def compute(self) -> None:
        spec = self.spec
        weight, update = self.load(spec.weight, spec.dtype), self.load(spec.update, "bfloat16")
        (lr,) = ptx.load("global", spec.lr, Float32)
        pairs = zip(weight, update, strict=True)
        moved = [w - lr * ptx.fma(spec.decay, w, spec.ratio * u) for w, u in pairs]
        self.store(spec.weight, moved, spec.dtype)
