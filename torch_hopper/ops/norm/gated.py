"""`gated_rms_norm` and its backward op."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference import norm as reference
from ...runtime.backward import BackwardOfX
from ...runtime.checks import (
    FLOATS,
    check_choice,
    check_finite,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, dtype_name, launch, round_up, trimmed
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.norm import gated as specs
from ...specs.norm.kernels import MAX_ROWS, MAX_WIDTH, pipeline, rows_ahead
from .launch import Inputs, Settings, add_up, check_cluster

_Spec = TypeVar("_Spec", bound=specs.GatedNorm)
_ARGUMENTS = (
    'Tensor x, Tensor gate, Tensor weight, *, float eps=1e-06, str activation="silu",'
    " bool gate_first=False, int groups=1"
)


class _GatedNorm(Call):
    def __init__(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        *,
        eps: float = 1e-6,
        activation: str = "silu",
        gate_first: bool = False,
        groups: int = 1,
    ) -> None:
        self.x, self.gate, self.weight, self.device = x, gate, weight, x.device
        self.eps, self.activation, self.gate_first, self.groups = (
            eps,
            activation,
            gate_first,
            groups,
        )
        dtypes = floats_on(self.device, FLOATS)
        check_tensor("x", x, self.device, dtypes)
        if not x.shape or not 1 <= x.shape[-1] <= MAX_WIDTH:
            refuse_shape("x", x, f"[..., width] with a width of 1 to {MAX_WIDTH}")
        width = x.shape[-1]
        if groups < 1 or width % groups or width > groups * specs.MAX_GROUP_WIDTH:
            accepted = f"a divisor of {width} that leaves at most {specs.MAX_GROUP_WIDTH} to each"
            refuse("groups", groups, accepted)
        if x.numel() * groups > MAX_ROWS * width:
            refuse("the number of rows", x.numel() // width, f"at most {MAX_ROWS // groups}")
        check_tensor("gate", gate, self.device, dtypes, x.shape)
        check_tensor("weight", weight, self.device, dtypes, (width,))
        check_choice("activation", activation, specs.ACTIVATIONS)
        check_finite("eps", eps, at_least=0)
        self.group_width = width // groups
        self.dtype = x.dtype if gate.dtype == x.dtype else torch.float32
        """In which the kernels read and write."""

    def by_group(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, (self.groups, tensor.shape[-1] // self.groups))

    def reference_arguments(self) -> tuple:
        tensors = map(self.by_group, (self.x, self.gate, self.weight))
        return *tensors, self.eps, self.activation, self.gate_first

    def padded(self, tensor: Tensor) -> Tensor:
        """Each group to whole vectors."""
        more = -self.group_width % 8
        return F.pad(self.by_group(tensor), (0, more)).flatten(-2) if more else tensor

    def unpadded(self, tensor: Tensor, like: Tensor) -> Tensor:
        if self.group_width % 8:
            tensor = trimmed(self.by_group(tensor), self.group_width).flatten(-2)
        return tensor.to(like.dtype)

    def described(self, way: type[_Spec], *others: Tensor) -> tuple[_Spec, Inputs]:
        """This call keeps the copies alive."""
        width, dtype = round_up(self.group_width, 8), self.dtype
        spec, geometry = specs.plan(way, dtype_name(dtype), self.activation, self.gate_first, width)
        check_cluster(spec, self.device, geometry, width)
        tensors = [self.padded(tensor.to(dtype)) for tensor in (self.x, self.gate, *others)]
        inputs = Inputs(tensors, dtype)
        (weight,) = inputs.parameters(self.padded(self.weight))
        self._kept_alive = tensors, weight
        problem = inputs.problem(Settings(False, self.eps, 0.0), [weight])
        spec = replace(
            spec,
            problem=problem._replace(width=width, per_element=1 / self.group_width),
            geometry=geometry,
            source=inputs.described[0],
            gate=inputs.described[1],
            weight=address(weight),
            groups=self.groups,
        )
        return spec, inputs


class GatedRmsNorm(_GatedNorm, schema=f"gated_rms_norm({_ARGUMENTS}) -> Tensor"):
    batched_as_rows = "x", "gate"

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.x) + "."
        return Sharding({"x": rows, "gate": rows}, [rows])

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        results = reference.gated_forward(*self.reference_arguments())
        return self.allocate().copy_(results.flatten(-2))

    def launch(self) -> Tensor:
        if self.x.numel() == 0:
            return self.allocate()
        spec, inputs = self.described(specs.GatedNormForward)
        out = inputs.new_output(self.x, self.dtype)
        ahead = rows_ahead(spec, inputs.width, gpu_of(self.device).memory_rate)
        launch(replace(spec, out=address(out), rows_ahead=ahead), self.device)
        return self.unpadded(out, self.x)


class GatedRmsNormBackward(
    BackwardOfX,
    _GatedNorm,
    schema=f"_gated_rms_norm_backward(Tensor grad_out, {_ARGUMENTS})"
    " -> (Tensor grad_x, Tensor grad_gate, Tensor grad_weight)",
):
    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.x) + "."
        return Sharding(dict.fromkeys(("grad_out", "x", "gate"), rows), [rows, rows, "."])

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(t.new_empty(t.shape) for t in (self.x, self.gate, self.weight))

    def reference(self) -> tuple[Tensor, ...]:
        grads = reference.gated_backward(self.by_group(self.grad_out), *self.reference_arguments())
        pairs = zip(self.allocate(), grads, strict=True)
        return tuple(target.copy_(grad.flatten(-2)) for target, grad in pairs)

    def launch(self) -> tuple[Tensor, ...]:
        if self.x.numel() == 0:
            return tuple(target.zero_() for target in self.allocate())
        spec, inputs = self.described(specs.GatedNormBackward, self.grad_out)
        sizes = inputs.rows * self.groups, spec.problem.width
        clusters, stages = pipeline(spec, spec.geometry, *sizes, *gpu_of(self.device))
        parts = max(clusters // self.groups, 1)
        grads = [inputs.new_output(self.x, self.dtype) for _ in range(2)]
        sums = self.x.new_empty(parts, 1, inputs.width, dtype=torch.float32)
        spec = replace(
            spec,
            grad_out=inputs.described[2],
            grad_source=address(grads[0]),
            grad_gate=address(grads[1]),
            sums=address(sums),
            clusters=parts * self.groups,
            stages=stages,
        )
        launch(spec, self.device)
        of_weight = self.weight.new_empty(inputs.width)
        add_up(sums, inputs.width, [of_weight, None])
        return tuple(map(self.unpadded, (*grads, of_weight), (self.x, self.gate, self.weight)))
