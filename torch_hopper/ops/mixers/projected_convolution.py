"""The convolution on some columns of a projection, whose gradient it writes as one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.backward import BackwardOfX
from ...runtime.checks import check_tensor, refuse_shape
from ...runtime.launching import aligned, launch
from ...runtime.op import Call
from ...specs.mixers import convolution as specs
from .convolution import CausalConv1d, CausalConv1dBackward, Convolution

_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens"
_GRADIENTS = "(Tensor grad_projected, Tensor grad_weight, Tensor? grad_bias)"
_Run = Callable[[Call], Any]


def _like(*tensors: Tensor | None) -> tuple:
    return tuple(None if t is None else t.new_empty(t.shape) for t in tensors)


class PartsBackward(
    Convolution,
    schema=f"_causal_conv1d_parts_backward({_ARGUMENTS}, Tensor[] grads, *, int first,"
    f" str activation) -> {_GRADIENTS}",
):
    """Three of `grads`, from `first` on, are those of the output's parts. The others belong to the
    columns on either side of x, and are copied."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor | None,
        grads: Sequence[Tensor],
        *,
        first: int,
        activation: str,
    ) -> None:
        super().__init__(x, weight, bias, None, cu_seqlens, activation=activation)
        self.left, self.parts, self.right = grads[:first], grads[first:][:3], grads[first + 3 :]
        self.widths = [grad.shape[-1] for grad in (*self.left, x, *self.right)]
        for grad in grads:
            check_tensor(
                "a gradient", grad, self.device, (x.dtype,), (*x.shape[:-1], grad.shape[-1])
            )
        if len(self.parts) < 3 or sum(part.shape[-1] for part in self.parts) != x.shape[-1]:
            refuse_shape("x", x, "that of three gradients side by side")

    def flops(self) -> int:
        return 2 * super().flops()

    def allocate(self) -> tuple:
        return self.x.new_empty(*self.x.shape[:-1], sum(self.widths)), *_like(
            self.weight, self.bias
        )

    def _by_copies(self, run: _Run) -> tuple:
        tensors = self.x, self.weight, self.bias, None, self.sequences.cu_seqlens
        call = CausalConv1dBackward(
            torch.cat([*self.parts], -1), None, *tensors, activation=self.activation
        )
        of_x, of_weight, of_bias, _ = run(call)
        return torch.cat([*self.left, of_x, *self.right], -1).contiguous(), of_weight, of_bias

    def reference(self) -> tuple:
        return self._by_copies(lambda call: call.reference())

    def launch(self) -> tuple:
        widths = [part.shape[-1] for part in self.parts]
        if self.is_empty or any(width % 8 for width in (*widths, *self.widths)):
            return self._by_copies(lambda call: call.launch())
        spec, joined = self.described(specs.ConvolutionBackward), self.allocate()[0]
        parts, targets = list(map(aligned, self.parts, widths)), [*joined.split(self.widths, -1)]
        grad_out, of_x = specs.Parts(*map(self.rows, parts)), targets.pop(len(self.left))
        totals = self.run_backward(replace(spec, grad_out=grad_out, grad_x=self.rows(of_x)), joined)
        for target, grad in zip(targets, (*self.left, *self.right), strict=True):
            target.copy_(grad)
        return joined, *totals


class _Gated(Convolution):
    """`gate * convolution(before * x)`, as in LFM2. These are the thirds of `projected`, whose
    width is a multiple of 24. The option `gate` says which third that is."""

    def __init__(
        self,
        projected: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor | None,
        *,
        gate: int,
        activation: str,
    ) -> None:
        if projected.shape[-1] % 24:
            refuse_shape("x", projected, "[..., 3 * C] with C a multiple of 8")
        self.projected, self.gate_place = projected, gate
        x, self.before, self.gate = self.thirds(projected)
        super().__init__(x, weight, bias, None, cu_seqlens, activation=activation)

    def thirds(self, tensor: Tensor) -> list[Tensor]:
        """In the order x, before, gate."""
        thirds = [*tensor.unflatten(-1, (3, tensor.shape[-1] // 3)).unbind(-2)]
        gate = thirds.pop(self.gate_place)
        return [*thirds, gate]

    def plain_arguments(self) -> tuple:
        x, before = self.widened(self.x, self.before)
        return x * before, self.weight, self.bias, None, self.sequences.cu_seqlens

    def convolved(self) -> Tensor:
        return CausalConv1d(*self.plain_arguments(), activation=self.activation).reference()[0]

    def with_gates(self, way: type) -> Any:
        self._gates = [aligned(tensor, self.x.shape[-1]) for tensor in (self.before, self.gate)]
        before, gate = map(self.rows, self._gates)
        return replace(self.described(way), is_gated=True, before=before, gate=gate)


class GatedConv1d(
    _Gated, schema=f"_gated_conv1d({_ARGUMENTS}, *, int gate, str activation) -> Tensor"
):
    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        return self.allocate().copy_(self.gate * self.convolved())

    def launch(self) -> Tensor:
        if self.is_empty:
            return self.allocate().zero_()
        spec, out = self.with_gates(specs.ConvolutionForward), self.allocate()
        launch(replace(spec, out=self.rows(out)), self.device)
        self.sequences.zero_outside(out)
        return out


class GatedConv1dBackward(
    BackwardOfX,
    _Gated,
    schema=f"_gated_conv1d_backward(Tensor grad_out, {_ARGUMENTS}, *, int gate, str activation)"
    f" -> {_GRADIENTS}",
):
    def flops(self) -> int:
        return 2 * super().flops()

    def allocate(self) -> tuple:
        return _like(self.projected, self.weight, self.bias)

    def reference(self) -> tuple:
        (grad,), joined = self.widened(self.grad_out), self.allocate()[0]
        arguments: tuple = grad * self.gate, None, *self.plain_arguments()
        of_product, *totals, _ = CausalConv1dBackward(
            *arguments, activation=self.activation
        ).reference()
        grads = of_product * self.before, of_product * self.x, grad * self.convolved()
        for target, gradient in zip(self.thirds(joined), grads, strict=True):
            target.copy_(gradient)
        return joined, *totals

    def launch(self) -> tuple:
        if self.is_empty:
            return tuple(None if t is None else t.zero_() for t in self.allocate())
        spec, joined = self.with_gates(specs.ConvolutionBackward), self.allocate()[0]
        grad = aligned(self.grad_out, self.x.shape[-1])
        of_x, of_before, of_gate = map(self.rows, self.thirds(joined))
        grads = {"grad_x": of_x, "grad_before": of_before, "grad_gate": of_gate}
        spec = replace(spec, grad_out=specs.Parts(self.rows(grad)), **grads)
        return joined, *self.run_backward(spec, joined)
