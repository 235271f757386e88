"""`_modulated_norm`, which has a weight and a bias for each sample, and its backward op."""

from typing import Any

import torch
from torch import Tensor

from ...reference import norm as reference
from ...runtime.checks import FLOATS, check_tensor, floats_on, refuse_shape
from ...runtime.op import Call
from ...specs.norm.modulated import MAX_WIDTH, ModulatedNormForward
from . import launch as norm_launch
from .launch import Settings

_SETTINGS = "bool centred, float eps, float weight_offset"


def takes_width(width: int) -> bool:
    return 0 < width <= MAX_WIDTH and width % 8 == 0


def by_sample(rows: Tensor, samples: int) -> Tensor:
    """[samples, rows of each, width]."""
    width = rows.shape[-1]
    return rows.reshape(samples, rows.numel() // max(samples * width, 1), width)


def check_vectors(name: str, vectors: Tensor, rows: Tensor) -> None:
    """One for each sample of `rows`, or one for all."""
    check_tensor(name, vectors, rows.device, floats_on(rows.device, FLOATS))
    counts = (1, rows.shape[0]) if rows.dim() > 1 else (1,)
    if vectors.dim() != 2 or vectors.shape[0] not in counts or vectors.shape[1] != rows.shape[-1]:
        refuse_shape(name, vectors, f"[{' or '.join(map(str, counts))}, {rows.shape[-1]}]")


class _Modulated(Call):
    def __init__(self, source: Tensor, weight: Tensor, settings: Settings) -> None:
        self.source, self.weight, self.device = source, weight, source.device
        self.settings = settings
        check_tensor("input", source, self.device, floats_on(self.device, FLOATS))
        if source.dim() == 0 or not takes_width(source.shape[-1]):
            refuse_shape("input", source, f"[..., a multiple of 8 up to {MAX_WIDTH}]")
        check_vectors("weight", weight, source)
        self.samples = weight.shape[0]


class ModulatedNorm(
    _Modulated,
    schema="_modulated_norm(Tensor input, Tensor weight, Tensor? bias,"
    f" *, {_SETTINGS}, ScalarType? out_dtype=None) -> Tensor",
):
    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        centred: bool,
        eps: float,
        weight_offset: float,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(source, weight, Settings(centred, eps, weight_offset))
        self.bias, self.out_dtype = bias, out_dtype or source.dtype
        if bias is not None:
            check_tensor("bias", bias, self.device, floats_on(self.device, FLOATS), weight.shape)

    def allocate(self) -> Tensor:
        return self.source.new_empty(self.source.shape, dtype=self.out_dtype)

    def reference(self) -> Tensor:
        rows = by_sample(self.source, self.samples)
        bias = None if self.bias is None else self.bias[:, None]
        out = reference.forward(rows, self.weight[:, None], bias, *self.settings)
        return self.allocate().copy_(out.view(self.source.shape))

    def launch(self) -> Tensor:
        if self.source.numel() == 0:
            return self.allocate()
        arguments = self.source, None, self.weight, self.bias, self.settings, self.out_dtype
        return norm_launch.forward(*arguments, ModulatedNormForward, self.samples)[0]


class ModulatedNormBackward(
    _Modulated,
    schema="_modulated_norm_backward(Tensor grad_out, Tensor? grad_stream, Tensor input,"
    f" Tensor weight, ScalarType? bias_dtype, {_SETTINGS})"
    " -> (Tensor grad_input, Tensor grad_weight, Tensor? grad_bias)",
):
    """`grad_stream` is a second gradient of the input, which it adds."""

    def __init__(
        self,
        grad_out: Tensor,
        grad_stream: Tensor | None,
        source: Tensor,
        weight: Tensor,
        bias_dtype: torch.dtype | None,
        centred: bool,
        eps: float,
        weight_offset: float,
    ) -> None:
        super().__init__(source, weight, Settings(centred, eps, weight_offset))
        self.grad_out, self.grad_stream, self.bias_dtype = grad_out, grad_stream, bias_dtype

    def _parameter_gradients(self) -> list[Any]:
        dtypes = self.weight.dtype, self.bias_dtype
        return [dtype and self.weight.new_empty(self.weight.shape, dtype=dtype) for dtype in dtypes]

    def allocate(self) -> tuple:
        return self.source.new_empty(self.source.shape), *self._parameter_gradients()

    def reference(self) -> tuple:
        grad_out, source = (by_sample(x, self.samples) for x in (self.grad_out, self.source))
        gradient, *sums = reference.modulated_backward(
            grad_out, source, self.weight, *self.settings
        )
        gradient = gradient.view(self.source.shape)
        gradient = gradient if self.grad_stream is None else gradient + self.grad_stream
        pairs = zip(self.allocate(), (gradient, *sums), strict=True)
        return tuple(None if target is None else target.copy_(value) for target, value in pairs)

    def launch(self) -> tuple:
        if self.source.numel() == 0:
            return tuple(None if target is None else target.zero_() for target in self.allocate())
        staged, targets = (
            (self.source, self.grad_out, self.grad_stream),
            self._parameter_gradients(),
        )
        input_dtype = None if self.grad_stream is None else self.source.dtype
        arguments = staged, self.weight, self.settings, input_dtype, targets, self.samples
        return norm_launch.backward(*arguments)[0], *targets
