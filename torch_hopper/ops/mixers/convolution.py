"""`causal_conv1d` and its backward op."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...reference import convolution as reference
from ...reference.sequences import dense_parts
from ...runtime.autocast import Autocast
from ...runtime.backward import BackwardOfX
from ...runtime.checks import FLOATS, check_choice, check_tensor, floats_on, refuse_shape
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch, round_up
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.mixers import convolution as specs
from ...specs.mixers.tensors import Rows
from ..norm.launch import add_up
from .padding import padded, unpadded
from .sequences import Sequences
from .sharding import mixer_sharding

_Spec = TypeVar("_Spec", bound=specs.Convolution)
MAX_CHANNELS = 2**24
_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias=None, Tensor? state=None, Tensor? cu_seqlens=None,"
    ' *, str activation="none"'
)


class Convolution(Call):
    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        activation: str = "none",
    ) -> None:
        self.x, self.weight, self.bias, self.state = x, weight, bias, state
        self.activation, self.device = activation, x.device
        self.sequences = Sequences("x", x, ["C"], cu_seqlens)
        channels, dtypes = x.shape[-1], floats_on(self.device, FLOATS)
        check_tensor("x", x, self.device, dtypes)
        if channels > MAX_CHANNELS:
            refuse_shape("x", x, f"[..., C] with C up to {MAX_CHANNELS}")
        check_tensor("weight", weight, self.device, dtypes)
        if weight.shape[:-1] != (channels,) or not 1 <= weight.shape[1] <= specs.MAX_TAPS:
            refuse_shape("weight", weight, f"[{channels}, W] with W from 1 to {specs.MAX_TAPS}")
        self.state_shape = self.sequences.count, channels, weight.shape[1] - 1
        if bias is not None:
            check_tensor("bias", bias, self.device, dtypes, (channels,))
        if state is not None:
            check_tensor("state", state, self.device, dtypes, self.state_shape)
        check_choice("activation", activation, specs.ACTIVATIONS)

    def flops(self) -> int:
        return 2 * self.x.numel() * self.weight.shape[1]

    @property
    def is_empty(self) -> bool:
        return self.x.numel() == 0 or self.sequences.count == 0

    def states_or_zeros(self, states: Tensor | None) -> Tensor:
        """A copy, in the dtype of x."""
        zeros = self.x.new_zeros(self.state_shape)
        return zeros if states is None else zeros.copy_(states)

    def widened(self, *tensors: Tensor) -> list[Tensor]:
        dtype = torch.promote_types(self.x.dtype, torch.float32)
        return [tensor.to(dtype).contiguous() for tensor in tensors]

    def widened_inputs(self) -> list[Tensor]:
        bias = self.x.new_zeros(self.x.shape[-1]) if self.bias is None else self.bias
        return self.widened(self.x, self.weight, bias, self.states_or_zeros(self.state))

    def described(self, way: type[_Spec]) -> _Spec:
        """With its inputs, whose channels are padded to whole vectors. This call keeps them."""
        x, taps = self.x, int(self.weight.shape[1])
        spec, self._channels = (
            way(dtype_name(x.dtype), taps, self.activation),
            round_up(x.shape[-1], 8),
        )
        given = [tensor.dtype for tensor in (self.weight, self.bias) if tensor is not None]
        dtype = x.dtype if set(given) == {x.dtype} else torch.float32
        self._inputs = x, weight, bias, state = (
            aligned(x, self._channels),
            padded(self.weight, (self._channels, taps), dtype),
            padded(self.bias, (self._channels,), dtype),
            padded(self.state, self.padded_state_shape, x.dtype),
        )
        sms = gpu_of(self.device).sms
        piece_rows = spec.piece_rows_for(x.numel() // self._channels, self._channels, sms)
        return replace(
            spec,
            sequences=self.sequences.described(),
            piece_rows=piece_rows,
            slots=self.sequences.slots(piece_rows),
            x=self.rows(x),
            weight=address(weight),
            bias=address(bias),
            has_float32_parameters=int(dtype == torch.float32),
            state=address(state),
        )

    @property
    def padded_state_shape(self) -> tuple[int, int, int]:
        return self.state_shape[0], self._channels, self.state_shape[2]

    def rows(self, tensor: Tensor) -> Rows:
        return self.sequences.rows(tensor[..., None, :])

    def run_backward(self, spec: specs.ConvolutionBackward, written: Tensor) -> list:
        """Gives the gradients of the weight and the bias. The others lie in `written`."""
        parameters, width = (self.weight, self.bias), spec.x.width
        sums = [
            None if t is None else self.x.new_empty(spec.slots, 1, width * n, dtype=torch.float32)
            for t, n in zip(parameters, (spec.taps, 1), strict=True)
        ]
        launch(replace(spec, weight_sums=address(sums[0]), bias_sums=address(sums[1])), self.device)
        self.sequences.zero_outside(written)
        return list(map(_total, sums, parameters))


class _WithStates(Convolution):
    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return mixer_sharding(given, {"x": "c"}, {"weight": "c.", "bias": "c"}, "c.")


class CausalConv1d(
    _WithStates, schema=f"causal_conv1d({_ARGUMENTS}) -> (Tensor out, Tensor final_state)"
):
    autocast = Autocast(("x",))

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.x.new_empty(self.x.shape), self.x.new_empty(self.state_shape)

    def reference(self) -> tuple[Tensor, Tensor]:
        (out, final), (x, weight, bias, state) = self.allocate(), self.widened_inputs()
        out.zero_()
        for rows, entries in dense_parts(x, self.sequences.cu_seqlens):
            results = reference.forward(x[rows], weight, bias, state[entries], self.activation)
            out[rows], final[entries] = results
        return out, final

    def launch(self) -> tuple[Tensor, Tensor]:
        if self.is_empty:
            return self.x.new_zeros(self.x.shape), self.states_or_zeros(self.state)
        spec = self.described(specs.ConvolutionForward)
        out = self.x.new_empty(*self.sequences.shape, spec.x.width)
        final = self.x.new_empty(self.padded_state_shape)
        launch(replace(spec, out=self.rows(out), final_state=address(final)), self.device)
        self.sequences.zero_outside(out)
        return unpadded(out, self.x.shape), unpadded(final, self.state_shape)


class CausalConv1dBackward(
    BackwardOfX,
    _WithStates,
    schema=f"_causal_conv1d_backward(Tensor grad_out, Tensor? grad_final_state, {_ARGUMENTS})"
    " -> (Tensor grad_x, Tensor grad_weight, Tensor? grad_bias, Tensor? grad_state)",
):
    """The state's gradient has the dtype of x."""

    def __init__(self, grad_out: Tensor, grad_final: Tensor | None, *args: Any, **options: Any):
        super().__init__(grad_out, *args, **options)
        self.grad_final, dtypes = grad_final, (self.x.dtype,)
        if grad_final is not None:
            check_tensor("grad_final_state", grad_final, self.device, dtypes, self.state_shape)

    def flops(self) -> int:
        return 2 * super().flops()

    def allocate(self) -> tuple:
        inputs = self.x, self.weight, self.bias
        of_state = None if self.state is None else self.x.new_empty(self.state_shape)
        return *(None if t is None else t.new_empty(t.shape) for t in inputs), of_state

    def reference(self) -> tuple:
        x, weight, bias, state = inputs = self.widened_inputs()
        grad, grad_final = self.widened(self.grad_out, self.states_or_zeros(self.grad_final))
        of_x, of_weight, of_bias, of_state = grads = list(map(torch.zeros_like, inputs))
        for rows, entries in dense_parts(x, self.sequences.cu_seqlens):
            tensors = grad[rows], grad_final[entries], x[rows], weight, bias, state[entries]
            of_x[rows], *sums, of_state[entries] = reference.backward(*tensors, self.activation)
            of_weight += sums[0]
            of_bias += sums[1]
        pairs = zip(self.allocate(), grads, strict=True)
        return tuple(None if target is None else target.copy_(grad) for target, grad in pairs)

    def launch(self) -> tuple:
        if self.is_empty:
            of_state = None if self.state is None else self.states_or_zeros(self.grad_final)
            return *(None if t is None else t.zero_() for t in self.allocate()[:3]), of_state
        spec, x = self.described(specs.ConvolutionBackward), self.x
        channels, state_shape = spec.x.width, self.padded_state_shape
        grad, grad_final = (
            aligned(self.grad_out, channels),
            padded(self.grad_final, state_shape, x.dtype),
        )
        of_x = x.new_empty(grad.shape)
        of_state = None if self.state is None else x.new_empty(state_shape)
        spec = replace(
            spec,
            grad_out=specs.Parts(self.rows(grad)),
            grad_final_state=address(grad_final),
            grad_x=self.rows(of_x),
            grad_state=address(of_state),
        )
        of_weight, of_bias = self.run_backward(spec, of_x)
        of_state = None if of_state is None else unpadded(of_state, self.state_shape)
        return unpadded(of_x, x.shape), of_weight, of_bias, of_state


def _total(sums: Tensor | None, parameter: Tensor | None) -> Tensor | None:
    if sums is None or parameter is None:
        return None
    total = parameter.new_empty(round_up(parameter.shape[0], 8), *parameter.shape[1:])
    add_up(sums, total.numel(), [total, None])
    return unpadded(total, parameter.shape)
