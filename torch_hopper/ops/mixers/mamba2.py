"""`mamba2_scan` and its backward op."""

from typing import Any

import torch
from torch import Tensor

from ...reference import mamba2 as reference
from ...reference.sequences import dense_parts
from ...runtime.autocast import Autocast
from ...runtime.backward import BackwardOfX
from ...runtime.checks import FLOATS, HALVES, check_tensor, floats_on, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.mixers.mamba2 import MAX_WIDTH
from .mamba2_launch import Inputs, Launcher
from .sequences import Sequences
from .sharding import mixer_sharding, shared_heads

MAX_HEADS = 100_000
_ARGUMENTS = (
    "Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, Tensor? d=None, Tensor? state=None,"
    " Tensor? cu_seqlens=None"
)


class _Mamba2(Call):
    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> None:
        self.inputs, self.x, device = Inputs(x, dt, a, b, c, d, state), x, x.device
        self.device, self.sequences = device, Sequences("x", x, ["H", "P"], cu_seqlens)
        *tokens, heads, width = x.shape
        check_tensor("x", x, device, floats_on(device, HALVES))
        if not (1 <= heads <= MAX_HEADS and 1 <= width <= MAX_WIDTH):
            refuse_shape(
                "x", x, f"[..., H, P] with H from 1 to {MAX_HEADS}, P from 1 to {MAX_WIDTH}"
            )
        check_tensor("dt", dt, device, floats_on(device, FLOATS), x.shape[:-1])
        for name, vector in (("a", a), ("d", d)):
            if vector is not None:
                check_tensor(name, vector, device, floats_on(device, FLOATS), (heads,))
        check_tensor("b", b, device, (x.dtype,))
        if b.shape[:-2] != x.shape[:-2] or b.shape[-2] < 1 or heads % b.shape[-2]:
            refuse_shape("b", b, f"{tokens} + [G, N] with G a divisor of H, {heads}")
        if not 1 <= b.shape[-1] <= MAX_WIDTH:
            refuse_shape("b", b, f"[..., G, N] with N from 1 to {MAX_WIDTH}")
        check_tensor("c", c, device, (x.dtype,), b.shape)
        self.state_shape = heads, width, b.shape[-1]
        self.sequences.check_state("state", state, self.state_shape)
        self.state_dtype = torch.float64 if x.dtype == torch.float64 else torch.float32

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        by_token = dict.fromkeys("bc", shared_heads(given.b)) | {"dt": "h", "x": "h."}
        return mixer_sharding(given, by_token, {"a": "h", "d": "h"}, "h..")

    def flops(self) -> int:
        """Of the recurrence, which has two products with the state for each token."""
        return 4 * self.state_shape[2] * self.x.numel()

    @property
    def is_empty(self) -> bool:
        return self.x.numel() == 0 or self.sequences.count == 0

    def new_states(self) -> Tensor:
        return self.x.new_empty(self.sequences.count, *self.state_shape, dtype=self.state_dtype)

    def states_or_zeros(self, states: Tensor | None) -> Tensor:
        return self.new_states().zero_() if states is None else self.new_states().copy_(states)

    def widened_inputs(self) -> list[Tensor]:
        x, dt, a, b, c, d, state = self.inputs
        tensors = x, dt, a, b, c, torch.zeros_like(a) if d is None else d
        return [
            *(t.to(self.state_dtype).contiguous() for t in tensors),
            self.states_or_zeros(state),
        ]

    def parts(self) -> list[tuple]:
        """For each dense part of the call, its index in each input."""
        parts = dense_parts(self.x, self.sequences.cu_seqlens)
        return [(rows, rows, ..., rows, rows, ..., entries) for rows, entries in parts]


class Mamba2Scan(_Mamba2, schema=f"mamba2_scan({_ARGUMENTS}) -> (Tensor out, Tensor final_state)"):
    autocast = Autocast(("x", "b", "c"))
    checkpoint = Checkpoint.SAVE

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.x.new_empty(self.x.shape), self.new_states()

    def reference(self) -> tuple[Tensor, Tensor]:
        (out, final), inputs = self.allocate(), self.widened_inputs()
        out.zero_()
        for part in self.parts():
            out[part[0]], final[part[-1]] = reference.forward(
                *map(Tensor.__getitem__, inputs, part)
            )
        return out, final

    def launch(self) -> tuple[Tensor, Tensor]:
        if self.is_empty:
            return self.x.new_zeros(self.x.shape), self.states_or_zeros(self.inputs.state)
        return Launcher(self.sequences, self.inputs).forward()


class Mamba2ScanBackward(
    BackwardOfX,
    _Mamba2,
    schema=f"_mamba2_scan_backward(Tensor grad_out, Tensor? grad_final_state, {_ARGUMENTS})"
    " -> (Tensor grad_x, Tensor grad_dt, Tensor grad_a, Tensor grad_b, Tensor grad_c,"
    " Tensor? grad_d, Tensor? grad_state)",
):
    def __init__(self, grad_out: Tensor, grad_final: Tensor | None, *args: Any) -> None:
        super().__init__(grad_out, *args)
        self.grad_final = grad_final
        self.sequences.check_state("grad_final_state", grad_final, self.state_shape)

    def flops(self) -> int:
        return 2 * super().flops()

    def allocate(self) -> tuple:
        return tuple(None if t is None else t.new_empty(t.shape) for t in self.inputs)

    def reference(self) -> tuple:
        inputs, grad = self.widened_inputs(), self.grad_out.to(self.state_dtype).contiguous()
        totals, grad_final = (
            list(map(torch.zeros_like, inputs)),
            self.states_or_zeros(self.grad_final),
        )
        for part in self.parts():
            incoming = grad[part[0]], grad_final[part[-1]]
            grads = reference.backward(*incoming, *map(Tensor.__getitem__, inputs, part))
            for total, index, gradient in zip(totals, part, grads, strict=True):
                total[index] += gradient
        pairs = zip(self.allocate(), totals, strict=True)
        return tuple(None if target is None else target.copy_(total) for target, total in pairs)

    def launch(self) -> tuple:
        if self.is_empty:
            of_state = None if self.inputs.state is None else self.states_or_zeros(self.grad_final)
            return *(None if t is None else t.zero_() for t in self.allocate()[:-1]), of_state
        return Launcher(self.sequences, self.inputs).backward(self.grad_out, self.grad_final)
