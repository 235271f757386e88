"""`rms_norm`, `layer_norm`, their forms with a residual, and their one backward op."""

from typing import Any

import torch
from torch import Tensor

from ...reference import norm as reference
from ...runtime.checks import (
    FLOATS,
    check_choice,
    check_finite,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.norm import kernels as specs
from ...specs.norm.kernels import MAX_ROWS, MAX_WIDTH
from . import launch as norm_launch
from .launch import Settings

_OPTIONS = "float weight_offset=0.0, ScalarType? out_dtype=None"
_RMS = f"Tensor? weight=None, *, float? eps=None, {_OPTIONS}"
_LAYER = f"Tensor? weight=None, Tensor? bias=None, *, float eps=1e-05, {_OPTIONS}"
_PAIR = "(Tensor out, Tensor residual_out)"
_DEFAULT_EPS = {False: torch.finfo(torch.float32).eps, True: 1e-5}


def settings_of(
    centred: bool, eps: float | None = None, weight_offset: float = 0.0, **_: Any
) -> Settings:
    return Settings(centred, _DEFAULT_EPS[centred] if eps is None else eps, weight_offset)


class Norm(Call):
    batched_as_rows = "input", "residual"
    centred = False
    has_residual = False

    def __init__(
        self,
        source: Tensor,
        residual: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        **options: Any,
    ) -> None:
        self.residual, self.weight, self.bias = residual, weight, bias
        self.source, self.device = source, source.device
        self.settings = settings_of(self.centred, **options)
        self.out_dtype = options.get("out_dtype") or source.dtype
        shape, dtypes = source.shape, floats_on(self.device, FLOATS)
        check_tensor("input", source, self.device, dtypes)
        if not shape or not 1 <= shape[-1] <= MAX_WIDTH:
            refuse_shape("input", source, f"[..., width] with a width of 1 to {MAX_WIDTH}")
        if source.numel() > MAX_ROWS * shape[-1]:
            refuse("the number of rows", source.numel() // shape[-1], f"at most {MAX_ROWS}")
        if self.residual is not None:
            check_tensor("residual", self.residual, self.device, dtypes, shape)
        for name, parameter in (("weight", self.weight), ("bias", self.bias)):
            if parameter is not None:
                check_tensor(name, parameter, self.device, dtypes, (shape[-1],))
        check_choice("out_dtype", self.out_dtype, dtypes)
        check_finite("eps", self.settings.eps, at_least=0)
        check_finite("weight_offset", self.settings.weight_offset)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.input) + "."
        return Sharding({"input": rows, "residual": rows}, [rows] * (1 + cls.has_residual))

    def allocate(self) -> Any:
        out = self.source.new_empty(self.source.shape, dtype=self.out_dtype)
        return out if self.residual is None else (out, self.residual.new_empty(out.shape))

    def reference(self) -> Any:
        outputs, source = self.allocate(), self.source
        out = outputs if self.residual is None else outputs[0]
        if self.residual is not None:
            source = outputs[1].copy_(source + self.residual)
        out.copy_(reference.forward(source, self.weight, self.bias, *self.settings))
        return outputs

    def launch(self) -> Any:
        if self.source.numel() == 0:
            return self.allocate()
        tensors = self.source, self.residual, self.weight, self.bias
        outputs = norm_launch.forward(*tensors, self.settings, self.out_dtype)
        return outputs if self.has_residual else outputs[0]


class _WithoutResidual(Norm):
    def __init__(self, source: Tensor, *parameters: Tensor | None, **options: Any) -> None:
        super().__init__(source, None, *parameters, **options)


class RmsNorm(_WithoutResidual, schema=f"rms_norm(Tensor input, {_RMS}) -> Tensor"):
    pass


class LayerNorm(_WithoutResidual, schema=f"layer_norm(Tensor input, {_LAYER}) -> Tensor"):
    centred = True


class AddRmsNorm(Norm, schema=f"add_rms_norm(Tensor input, Tensor residual, {_RMS}) -> {_PAIR}"):
    has_residual = True


class AddLayerNorm(
    Norm, schema=f"add_layer_norm(Tensor input, Tensor residual, {_LAYER}) -> {_PAIR}"
):
    centred = has_residual = True


class NormThenAdd(
    Norm,
    schema="_norm_then_add(Tensor input, Tensor residual, Tensor? weight, Tensor? bias,"
    " *, bool centred, float eps, float weight_offset) -> Tensor",
):
    """`residual + norm(input)`. The residual has the input's dtype, or is fp32."""

    def __init__(self, source: Tensor, residual: Tensor, *rest: Any, **options: Any) -> None:
        self.centred, self.stream = options.pop("centred"), residual
        super().__init__(source, residual, *rest, out_dtype=residual.dtype, **options)
        check_choice("the dtype of residual", residual.dtype, {source.dtype, torch.float32})

    def allocate(self) -> Tensor:
        return self.source.new_empty(self.source.shape, dtype=self.out_dtype)

    def reference(self) -> Tensor:
        update = reference.forward(self.source, self.weight, self.bias, *self.settings)
        return self.allocate().copy_(update + self.stream)

    def launch(self) -> Tensor:
        if self.source.numel() == 0:
            return self.allocate()
        tensors = self.source, self.residual, self.weight, self.bias
        return norm_launch.forward(*tensors, self.settings, self.out_dtype, specs.NormThenAdd)[0]


class NormBackward(
    Call,
    schema="_norm_backward(Tensor grad_out, Tensor? grad_residual_out, Tensor source,"
    " Tensor? weight, bool centred, float eps, float weight_offset, ScalarType? input_dtype,"
    " ScalarType? grad_weight_dtype, ScalarType? grad_bias_dtype)"
    " -> (Tensor grad_source, Tensor? grad_input, Tensor? grad_weight, Tensor? grad_bias)",
):
    """`source` is what was normalised. Only a form with a residual gives `input_dtype`, and it gets
    `grad_input` only where that differs from the source's.

    A parameter's dtype asks for its gradient.
    """

    def __init__(
        self,
        grad_out: Tensor,
        extra: Tensor | None,
        source: Tensor,
        weight: Tensor | None,
        centred: bool,
        eps: float,
        weight_offset: float,
        input_dtype: torch.dtype | None,
        *parameter_dtypes: Any,
    ) -> None:
        self.staged, self.weight, self.device = (source, grad_out, extra), weight, source.device
        self.settings = Settings(centred, eps, weight_offset)
        self.input_dtype, self.parameter_dtypes = input_dtype, parameter_dtypes
        check_tensor(
            "grad_out", grad_out, self.device, floats_on(self.device, FLOATS), source.shape
        )
        if extra is not None:
            check_tensor("grad_residual_out", extra, self.device, (source.dtype,), source.shape)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.source) + "."
        differs = given.input_dtype not in (None, given.source.dtype)
        sums = (
            "." if dtype else None for dtype in (given.grad_weight_dtype, given.grad_bias_dtype)
        )
        inputs = dict.fromkeys(("grad_out", "grad_residual_out", "source"), rows)
        return Sharding(inputs, [rows, rows if differs else None, *sums])

    def _parameter_gradients(self) -> list[Tensor | None]:
        source = self.staged[0]
        return [
            dtype and source.new_empty(source.shape[-1], dtype=dtype)
            for dtype in self.parameter_dtypes
        ]

    def allocate(self) -> tuple:
        source = self.staged[0]
        differs = self.input_dtype not in (None, source.dtype)
        copy = source.new_empty(source.shape, dtype=self.input_dtype) if differs else None
        return source.new_empty(source.shape), copy, *self._parameter_gradients()

    def reference(self) -> tuple:
        source, grad_out, extra = self.staged
        gradient, *sums = reference.backward(grad_out, source, self.weight, *self.settings)
        gradient = gradient if extra is None else gradient + extra
        pairs = zip(self.allocate(), (gradient, gradient, *sums), strict=True)
        return tuple(None if target is None else target.copy_(value) for target, value in pairs)

    def launch(self) -> tuple:
        if self.staged[0].numel() == 0:
            return tuple(None if target is None else target.zero_() for target in self.allocate())
        targets = self._parameter_gradients()
        arguments = self.staged, self.weight, self.settings, self.input_dtype, targets
        return *norm_launch.backward(*arguments), *targets
