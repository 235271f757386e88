"""Runs the norms on Hopper."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...runtime.checks import refuse
from ...runtime.hardware import fits_cluster, gpu_of
from ...runtime.launching import ALIGNMENT, address, aligned, dtype_name, launch, round_up, trimmed
from ...specs.base import FLOATS, Spec, ceil_div
from ...specs.norm import kernels as specs
from ...specs.norm import modulated

_Norm = TypeVar("_Norm", bound=specs.Norm)


class Settings(NamedTuple):
    centred: bool
    eps: float
    weight_offset: float


class Inputs:
    """Tensors of one shape, and parameters, as kernels take them. It keeps the copies alive."""

    def __init__(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> None:
        first = tensors[0]
        assert first is not None
        *self.sizes, self.width = first.shape
        self._by_element, self.rows = specs.goes_by_element(self.width), first.numel() // self.width
        self.padded = self.width if self._by_element else round_up(self.width, 8)
        self._dtype = dtype
        self._kept_alive: list[Tensor] = []
        self._is_flat = all(t is None or t.is_contiguous() for t in tensors)
        self.described = list(map(self._describe, tensors))

    def _describe(self, tensor: Tensor | None) -> specs.Rows:
        if tensor is None:
            return specs.Rows()
        if self._is_flat and self.width == self.padded and tensor.data_ptr() % ALIGNMENT == 0:
            return specs.Rows(address(tensor), inner=self.width * tensor.itemsize)
        shape = (-1, self.width) if self._is_flat else (-1, *self._middle_and_inner(), self.width)
        tensor = self._readable(tensor.reshape(shape))
        self._kept_alive.append(tensor)
        strides = [0, 0, *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
        return specs.Rows(address(tensor), *strides[-3:])

    def _readable(self, tensor: Tensor) -> Tensor:
        if self._by_element:
            return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
        return aligned(tensor, self.padded)

    def _middle_and_inner(self) -> list[int]:
        return [1, self.rows] if self._is_flat else [1, 1, *self.sizes][-2:]

    def parameters(self, *tensors: Tensor | None) -> list[Tensor | None]:
        """All in the input's dtype, or else all in fp32."""
        has_input_dtype = all(t is None or t.dtype == self._dtype for t in tensors)
        alike = [
            t if t is None else self._readable(t if has_input_dtype else t.float()) for t in tensors
        ]
        if len({t.stride(0) for t in alike if t is not None}) > 1:  # from sample to sample
            return [
                t if t is None else t.clone(memory_format=torch.contiguous_format) for t in alike
            ]
        return alike

    def problem(self, settings: Settings, parameters: Sequence[Tensor | None]) -> specs.Problem:
        offset = 1.0 if parameters[0] is None else settings.weight_offset
        are_float32 = any(t is not None and t.dtype == torch.float32 for t in parameters)
        (middle, inner), width = self._middle_and_inner(), self.width
        return specs.Problem(
            self.rows, middle, inner, width, 1 / width, settings.eps, offset, int(are_float32)
        )

    def new_output(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return like.new_empty((*self.sizes, self.padded), dtype=dtype)


def _variant(
    dtype: torch.dtype, out_dtype: torch.dtype, centred: bool, residual: Tensor | None
) -> tuple[str, str, bool, str]:
    residual_dtype = "none" if residual is None else dtype_name(residual.dtype)
    return dtype_name(dtype), dtype_name(out_dtype), centred, residual_dtype


def check_cluster(spec: Spec, device: torch.device, geometry: specs.Geometry, width: int) -> None:
    if not fits_cluster(spec, device, geometry.cluster):
        accepted = f"smaller: it takes a cluster of {geometry.cluster} SMs, which this GPU lacks"
        refuse("the width of input", width, accepted)


def _by_sample(spec: _Norm, parameters: Sequence[Tensor | None], samples: int) -> _Norm:
    """For a spec of all rows, if it is modulated."""
    if not isinstance(spec, modulated.ModulatedNorm):
        return spec
    stride = next((t.stride(0) * t.itemsize for t in parameters if t is not None), 0)
    problem = spec.problem._replace(rows=spec.problem.rows // samples)
    return replace(spec, problem=problem, samples=samples, sample_stride=stride)


def forward(
    source: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
    out_dtype: torch.dtype,
    kind: Any = specs.NormForward,
    samples: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """`kind` is the class of the spec. In a modulated one, each sample has a row of parameters."""
    inputs = Inputs((source, residual), source.dtype)
    variant = _variant(source.dtype, out_dtype, settings.centred, residual)
    spec, geometry = specs.plan(kind, variant, inputs.width)
    check_cluster(spec, source.device, geometry, inputs.width)
    out = inputs.new_output(source, out_dtype)
    total = None
    if residual is not None and not spec.adds_last:
        total = inputs.new_output(source, residual.dtype)
    parameters = inputs.parameters(weight, bias)
    spec = replace(
        spec,
        problem=inputs.problem(settings, parameters),
        geometry=geometry,
        source=inputs.described[0],
        addend=inputs.described[1],
        weight=address(parameters[0]),
        bias=address(parameters[1]),
        out=address(out),
        residual_out=address(total),
        rows_ahead=specs.rows_ahead(spec, inputs.width, gpu_of(source.device).memory_rate),
    )
    launch(_by_sample(spec, parameters, samples), source.device)
    return trimmed(out, inputs.width), None if total is None else trimmed(total, inputs.width)


def backward(
    staged: tuple[Tensor, Tensor, Tensor | None],
    weight: Tensor | None,
    settings: Settings,
    input_dtype: torch.dtype | None,
    parameter_gradients: Sequence[Tensor | None],
    samples: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`staged` is the source and both incoming gradients; `input_dtype` marks a residual form.

    Fills `parameter_gradients`. Returns the source's gradient, also in an input's other dtype.
    With `samples`, each has a row of the weight and of those gradients.
    """
    source, grad_out, _ = staged
    dtype = input_dtype or source.dtype
    inputs = Inputs(staged, dtype)
    variant = _variant(dtype, grad_out.dtype, settings.centred, source if input_dtype else None)
    kind = specs.NormBackward if samples is None else modulated.ModulatedNormBackward
    (spec, geometry), samples = specs.plan(kind, variant, inputs.width), samples or 1
    check_cluster(spec, source.device, geometry, inputs.width)
    gpu = gpu_of(source.device)
    clusters, stages = specs.pipeline(spec, geometry, inputs.rows, inputs.width, *gpu)
    if samples > 1:
        row_groups = ceil_div(inputs.rows // samples, geometry.cta_rows)
        clusters = modulated.ctas_per_sample(samples, clusters, row_groups)
    gradient = inputs.new_output(source, source.dtype)
    copy = None if dtype == source.dtype else inputs.new_output(source, dtype)
    sums = None
    if any(target is not None for target in parameter_gradients):
        shape = clusters, 1 + spec.has_bias, samples * round_up(inputs.width, 8)
        sums = source.new_empty(shape, dtype=torch.float32)
    (weight,) = inputs.parameters(weight)
    spec = replace(
        spec,
        problem=inputs.problem(settings, [weight]),
        geometry=geometry,
        source=inputs.described[0],
        grad_out=inputs.described[1],
        grad_residual_out=inputs.described[2],
        weight=address(weight),
        grad_source=address(gradient),
        grad_input=address(copy),
        sums=address(sums),
        clusters=clusters * samples,
        stages=stages,
    )
    launch(_by_sample(spec, [weight], samples), source.device)
    if sums is not None:
        add_up(sums, samples * inputs.width, parameter_gradients)
    return trimmed(gradient, inputs.width), None if copy is None else trimmed(copy, inputs.width)


def add_up(sums: Tensor, width: int, targets: Sequence[Tensor | None]) -> None:
    """fp32 [parts, 1 or 2, width padded to 8] into two vectors, in a fixed order."""
    grad_weight, grad_bias = (
        specs.Target(address(t), 0 if t is None else FLOATS.index(dtype_name(t.dtype)))
        for t in targets
    )
    spec = specs.NormParameterGradients(
        sums=address(sums),
        clusters=sums.shape[0],
        parameters=sums.shape[1],
        width=width,
        grad_weight=grad_weight,
        grad_bias=grad_bias,
    )
    launch(spec, sums.device)
