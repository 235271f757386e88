"""The elementwise ops of hybrid layers: `_mixer_rates`, `_output_gate`, and their backward ops."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.gemm import widened
from ...runtime.checks import FLOATS, HALVES, check_tensor, floats_on, refuse_shape
from ...runtime.launching import address, aligned, as_matrix, dtype_name, launch, round_up
from ...runtime.op import Call
from ...specs.base import ceil_div
from ...specs.mixers import gates as specs
from ..norm.launch import add_up
from .mamba2_launch import described_floats
from .sequences import Sequences

_RATES = "Tensor x, Tensor bias, Tensor log_rate, *, float low, float high, bool multiplies"


class _Rates(Call):
    """The rates are `-exp(log_rate)`, and the steps `softplus(x + bias).clamp(low, high)`.

    `out` is the steps, or if it `multiplies`, their products with the rates.
    """

    def __init__(
        self,
        x: Tensor,
        bias: Tensor,
        log_rate: Tensor,
        *,
        low: float,
        high: float,
        multiplies: bool,
    ) -> None:
        self.inputs, self.x, self.device = (x, bias, log_rate), x, x.device
        self.limits, self.multiplies = (low, high), multiplies
        for name, tensor in zip(("x", "bias", "log_rate"), self.inputs, strict=True):
            shape = None if name == "x" else x.shape[-1:]
            check_tensor(name, tensor, self.device, floats_on(self.device, FLOATS), shape)
        self.dtype = torch.promote_types(x.dtype, torch.float32)

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """The softplus's input, its output, and the rates."""
        x, bias, log_rate = (tensor.to(self.dtype).contiguous() for tensor in self.inputs)
        return x + bias, F.softplus(x + bias), -log_rate.exp()

    def described(self, way: type) -> Any:
        """This call keeps the copies alive."""
        x = as_matrix(self.x if self.x.stride(-1) == 1 else self.x.contiguous())
        self._kept = x, *(vector.contiguous() for vector in self.inputs[1:])
        tensors = dict(
            zip(("x", "bias", "log_rate"), map(described_floats, self._kept), strict=True)
        )
        sizes = {"rows": x.shape[0], "width": x.shape[1], "row_stride": x.stride(0)}
        low, high = self.limits
        return way(**tensors, **sizes, low=low, high=high, multiplies=int(self.multiplies))


class Rates(_Rates, schema=f"_mixer_rates({_RATES}) -> (Tensor out, Tensor rates)"):
    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(t.new_empty(t.shape, dtype=self.dtype) for t in self.inputs[:2])

    def reference(self) -> tuple[Tensor, ...]:
        _, steps, rates = self.terms()
        return steps.clamp(*self.limits) * (rates if self.multiplies else 1), rates

    def launch(self) -> tuple[Tensor, ...]:
        if self.x.numel() == 0:
            return self.reference()
        spec, (out, rates) = self.described(specs.Rates), self.allocate()
        launch(replace(spec, out=address(out), rates=address(rates)), self.device)
        return out, rates


class RatesBackward(
    _Rates,
    schema=f"_mixer_rates_backward(Tensor grad_out, Tensor? grad_rates, {_RATES})"
    " -> (Tensor grad_x, Tensor grad_bias, Tensor grad_log_rate)",
):
    def __init__(self, grad_out: Tensor, grad_rates: Tensor | None, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.grad_out, self.grad_rates = grad_out, grad_rates
        check_tensor("grad_out", grad_out, self.device, (self.dtype,), self.x.shape)
        if grad_rates is not None:
            check_tensor("grad_rates", grad_rates, self.device, (self.dtype,), self.x.shape[-1:])

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(t.new_empty(t.shape) for t in self.inputs)

    def reference(self) -> tuple[Tensor, ...]:
        (shifted, free, rates), grad = self.terms(), self.grad_out
        steps = free.clamp(*self.limits)
        of_x = grad * (rates if self.multiplies else 1) * (steps == free) * shifted.sigmoid()
        of_rates = as_matrix(grad * steps).sum(0) if self.multiplies else torch.zeros_like(rates)
        of_rates = of_rates if self.grad_rates is None else of_rates + self.grad_rates
        grads = of_x, as_matrix(of_x).sum(0), of_rates * rates
        return tuple(map(Tensor.copy_, self.allocate(), grads))

    def launch(self) -> tuple[Tensor, ...]:
        if self.x.numel() == 0:
            return self.reference()
        spec, (of_x, *of_vectors) = self.described(specs.RatesBackward), self.allocate()
        grads = [None if t is None else t.contiguous() for t in (self.grad_out, self.grad_rates)]
        shape = ceil_div(spec.rows, specs.RATE_ROWS), 2, round_up(spec.width, 8)
        sums = self.x.new_empty(shape, dtype=torch.float32)
        names = "grad_out", "grad_rates", "grad_x", "sums"
        addresses = dict(zip(names, map(address, (*grads, of_x, sums)), strict=True))
        launch(replace(spec, **addresses), self.device)
        add_up(sums, spec.width, of_vectors)
        return of_x, *of_vectors


class _Gate(Call):
    """`x * sigmoid(gate)`, on [batch, length, heads, D] with D a multiple of 8."""

    def __init__(self, x: Tensor, gate: Tensor, grad_out: Any = None) -> None:
        self.x, self.gate, self.grad_out, self.device = x, gate, grad_out, x.device
        self.sequences = Sequences("x", x, ["H", "D"], None)
        check_tensor("x", x, self.device, floats_on(self.device, HALVES))
        for tensor in (gate, *([] if grad_out is None else [grad_out])):
            check_tensor("a gate or a gradient", tensor, self.device, (x.dtype,), x.shape)
        if x.shape[3] % 8:
            refuse_shape("x", x, "[B, S, H, D] with D a multiple of 8")

    def run(self, out: Tensor, of_gate: Tensor | None = None) -> None:
        (batch, length, heads, width), given = self.x.shape, (self.x, self.gate, self.grad_out)
        tensors = [None if tensor is None else aligned(tensor, width) for tensor in given]
        x, gate, grad_out = map(self.sequences.rows, tensors)
        spec = specs.OutputGate(
            dtype_name(self.x.dtype, HALVES),
            is_backward=of_gate is not None,
            batch=batch,
            length=length,
            heads=heads,
            x=x,
            gate=gate,
            grad_out=grad_out,
            out=address(out),
            grad_gate=address(of_gate),
        )
        if out.numel():
            launch(spec, self.device)


class OutputGate(_Gate, schema="_output_gate(Tensor x, Tensor gate) -> Tensor"):
    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        return self.allocate().copy_(self.x * widened(self.gate).sigmoid())

    def launch(self) -> Tensor:
        self.run(out := self.allocate())
        return out


class OutputGateBackward(
    _Gate,
    schema="_output_gate_backward(Tensor x, Tensor gate, Tensor grad_out)"
    " -> (Tensor grad_x, Tensor grad_gate)",
):
    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(self.x.new_empty(self.x.shape) for _ in range(2))

    def reference(self) -> tuple[Tensor, ...]:
        of_x = (gate := widened(self.gate)).sigmoid() * self.grad_out
        return tuple(map(Tensor.copy_, self.allocate(), (of_x, of_x * self.x * (-gate).sigmoid())))

    def launch(self) -> tuple[Tensor, ...]:
        self.run(*(grads := self.allocate()))
        return grads
