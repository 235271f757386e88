"""`_gated_sum`: `residual + gate * update` with a gate for each sample; and its backward op."""

from typing import Any

import torch
from torch import Tensor

from ...reference.gemm import widened
from ...runtime.checks import HALVES, check_tensor, floats_on, refuse_shape
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, is_aligned, launch
from ...runtime.op import Call
from ...specs.base import ceil_div
from ...specs.blocks import kernels as specs
from ..norm.launch import add_up
from ..norm.modulated import by_sample, check_vectors


class _GatedPass(Call):
    def __init__(
        self, stream: Tensor, update: Tensor | None, gate: Tensor, dtype: torch.dtype
    ) -> None:
        """`dtype` is the update's."""
        self.stream, self.update, self.gate, self.dtype = stream, update, gate, dtype
        self.device = stream.device
        check_tensor("residual", stream, self.device, {dtype, torch.float32})
        if stream.dim() == 0 or stream.shape[-1] % specs.VECTOR:
            refuse_shape("residual", stream, f"[..., a multiple of {specs.VECTOR}]")
        if update is not None:
            dtypes = floats_on(self.device, HALVES)
            check_tensor("update", update, self.device, dtypes, stream.shape)
        check_vectors("gate", gate, stream)
        self.samples = gate.shape[0]

    def wide(self, rows: Any) -> Tensor:
        return widened(by_sample(rows, self.samples))

    def _plainly(self) -> Tensor:
        total = self.wide(self.stream) + self.wide(self.gate) * self.wide(self.update)
        return total.view(self.stream.shape)

    def run(self, kind: type[specs.GatedPass], out: Tensor, **fields: Any) -> None:
        gate = self.gate if self.gate.dtype == self.dtype else self.gate.float()
        tensors = {"stream": self.stream, "update": self.update, "gate": gate, "out": out}
        kept_alive = {
            name: aligned(by_sample(tensor, self.samples), out.shape[-1])
            for name, tensor in tensors.items()
            if tensor is not None
        }
        for name, tensor in kept_alive.items():
            strides = (stride * tensor.itemsize for stride in tensor.stride()[:2])
            fields[name] = specs.Samples(address(tensor), *strides)
        fields |= zip(("samples", "rows", "width"), kept_alive["out"].shape, strict=True)
        dtypes = dtype_name(self.dtype, HALVES), dtype_name(self.stream.dtype)
        launch(kind(*dtypes, has_float32_gate=int(gate.itemsize == 4), **fields), self.device)


class GatedSum(
    _GatedPass, schema="_gated_sum(Tensor residual, Tensor update, Tensor gate) -> Tensor"
):
    """The result has the residual's dtype, which is the update's or fp32."""

    def __init__(self, residual: Tensor, update: Tensor, gate: Tensor) -> None:
        super().__init__(residual, update, gate, update.dtype)

    def allocate(self) -> Tensor:
        return self.stream.new_empty(self.stream.shape)

    def reference(self) -> Tensor:
        return self.allocate().copy_(self._plainly())

    def launch(self) -> Tensor:
        out = self.allocate()
        if out.numel():
            self.run(specs.GatedSum, out)
        return out


class GatedSumInPlace(
    _GatedPass, schema="_gated_sum_(Tensor(a!) residual, Tensor update, Tensor gate) -> ()"
):
    def __init__(self, residual: Tensor, update: Tensor, gate: Tensor) -> None:
        super().__init__(residual, update, gate, update.dtype)

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        self.stream.copy_(self._plainly())

    def launch(self) -> None:
        if self.stream.numel() and self.stream.is_contiguous() and is_aligned(self.stream):
            self.run(specs.GatedSum, self.stream)
        else:
            self.reference()


class GatedSumBackward(
    _GatedPass,
    schema="_gated_sum_backward(Tensor grad_out, Tensor? update, Tensor gate, ScalarType dtype)"
    " -> (Tensor grad_update, Tensor? grad_gate)",
):
    """Only with the update does the gate get a gradient."""

    def allocate(self) -> tuple:
        of_gate = None if self.update is None else self.gate.new_empty(self.gate.shape)
        return self.stream.new_empty(self.stream.shape, dtype=self.dtype), of_gate

    def reference(self) -> tuple:
        (of_update, of_gate), grad = self.allocate(), self.wide(self.stream)
        of_update.copy_((grad * self.wide(self.gate)).view(of_update.shape))
        if of_gate is not None:
            of_gate.copy_((grad * self.wide(self.update)).sum(1))
        return of_update, of_gate

    def launch(self) -> tuple:
        if self.stream.numel() == 0:
            return self.reference()
        of_update, of_gate = self.allocate()
        if of_gate is None:
            self.run(specs.GatedSumBackward, of_update)
            return of_update, None
        samples, rows, width = by_sample(of_update, self.samples).shape
        cta_rows = specs.summed_rows(samples, rows, width, gpu_of(self.device).sms)
        shape = ceil_div(rows, cta_rows), 1, samples * width
        sums = of_gate.new_empty(shape, dtype=torch.float32)
        self.run(specs.GatedSumBackward, of_update, cta_rows=cta_rows, sums=address(sums))
        add_up(sums, samples * width, [of_gate, None])
        return of_update, of_gate
