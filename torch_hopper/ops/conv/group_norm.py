"""`group_norm`, and the op of its gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import group_norm as reference
from ...reference.gemm import widened
from ...runtime.checks import (
    FLOATS,
    check_choice,
    check_finite,
    check_sizes,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.declarations import Composite
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, dtype_name, launch, round_up
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.conv import group_norm as specs
from ...specs.gemm.parts import Matrix
from ..gemm.few_rows import floats_of
from ..gemm.gemm import check_addend
from ..norm.launch import add_up
from .images import addressable, new_images, writing

_PARAMETERS = "Tensor? weight=None, Tensor? bias=None"
_OPTIONS = 'int groups, float eps=1e-5, str activation="none"'
_LONGEST_STRIDE = 2**31


def _matrix(pixels: Tensor) -> Matrix:
    images, pixel, _ = pixels.stride()
    return Matrix(address(pixels), pixel * pixels.itemsize, images * pixels.itemsize)


def _by_batch(given: Any) -> dict[str, str]:
    images = "b" + "." * (given.input.ndim - 1)
    return {"input": images, "grad": images, "coefficients": "b.."}


class Normalising(Call):
    """What both directions have in common."""

    def __init__(
        self,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        groups: int,
        activation: str,
    ) -> None:
        self.source, self.parameters, self.device = source, (weight, bias), source.device
        self.groups, self.activation = groups, activation
        check_tensor("input", source, source.device, floats_on(source.device, FLOATS))
        if source.dim() < 2:
            refuse_shape("input", source, "[batch, channels, ...]")
        self.images, self.channels = source.shape[:2]
        self.pixels = math.prod(source.shape[2:])
        if groups < 1 or self.channels % groups != 0:
            refuse("groups", groups, f"a divisor of the {self.channels} channels")
        check_choice("activation", activation, specs.ACTIVATIONS)
        check_addend("weight", weight, source, (self.channels,))
        check_addend("bias", bias, source, (self.channels,))

    def by_channel(self, images: Tensor) -> Tensor:
        return images.reshape(self.images, self.channels, self.pixels)

    def readable(self, images: Tensor) -> Tensor:
        """[batch, pixels, channels], which the kernels can read in vectors."""
        pixels = images.movedim(1, -1).reshape(self.images, self.pixels, self.channels)
        if self.channels % specs.VECTOR:  # such a vector could end past the storage
            return torch.nn.functional.pad(pixels, (0, -self.channels % 8)).contiguous()
        is_near = pixels.stride(1) * pixels.itemsize < _LONGEST_STRIDE
        return addressable(pixels if is_near else pixels.contiguous())

    def sweeps(self, summing: type[specs.Sweeping]) -> tuple[specs.Sweep, specs.Sweep]:
        check_sizes(pixels=self.pixels, channels=self.images * self.channels)
        wave = summing.ctas_per_sm() * gpu_of(self.device).sms
        return specs.sweeps(self.images, self.pixels, self.channels, wave)

    def group_fields(self) -> dict[str, Any]:
        width = self.channels // self.groups
        return {
            "groups": self.groups,
            "group_width": width,
            "per_element": 1 / (width * self.pixels),
        }

    def new_table(self, *sizes: int) -> Tensor:
        """With an entry for each channel, and zeros that fill the last vector."""
        new = self.source.new_zeros if self.channels % specs.VECTOR else self.source.new_empty
        dtype = torch.float64 if self.source.dtype == torch.float64 else torch.float32
        return new((*sizes, round_up(self.channels, specs.VECTOR)), dtype=dtype)


class GroupNorm(
    Normalising,
    schema=f"_group_norm(Tensor input, {_PARAMETERS}, *, {_OPTIONS})"
    " -> (Tensor out, Tensor coefficients)",
):
    def __init__(
        self,
        source: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        groups: int,
        eps: float = 1e-5,
        activation: str = "none",
    ) -> None:
        super().__init__(source, weight, bias, groups, activation)
        self.eps = eps
        check_finite("eps", eps, at_least=0)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = _by_batch(given)
        return Sharding(letters, [letters["input"], letters["coefficients"]])

    def allocate(self) -> tuple[Tensor, Tensor]:
        out = new_images(self.source, self.source.shape)
        return out, self.new_table(self.images, len(specs.COEFFICIENTS))

    def reference(self) -> tuple[Tensor, Tensor]:
        out, coefficients = self.allocate()
        if out.numel() == 0:
            return out, coefficients.zero_()
        x, (weight, bias) = widened(self.by_channel(self.source)), self.parameters
        values, table = reference.forward(x, weight, bias, self.groups, self.eps, self.activation)
        coefficients[..., : self.channels] = table
        return out.copy_(values.view(out.shape)), coefficients

    def launch(self) -> tuple[Tensor, Tensor]:
        if self.source.numel() == 0:
            return self.reference()
        dtype, (summing, applying) = dtype_name(self.source.dtype), self.sweeps(specs.Moments)
        (out, coefficients), source = self.allocate(), self.readable(self.source)
        weight, bias = (floats_of(None if x is None else x[:, None]) for x in self.parameters)
        sums = coefficients.new_empty((self.images, summing.chunks, summing.channels, 4))
        tables: dict[str, Any] = {"sums": address(sums), "coefficients": address(coefficients)}
        launch(specs.Moments(dtype, sweep=summing, source=_matrix(source), **tables), self.device)
        affine: dict[str, Any] = {"weight": weight, "bias": bias, "eps": self.eps}
        launch(
            specs.Coefficients(sweep=summing, **affine, **self.group_fields(), **tables),
            self.device,
        )
        with writing(self.by_channel(out).mT) as target:
            images: dict[str, Any] = {"source": _matrix(source), "out": _matrix(target)}
            spec = specs.Normalise(dtype, self.activation, sweep=applying, **images, **tables)
            launch(spec, self.device)
        return out, coefficients


class GroupNormBackward(
    Normalising,
    schema=f"_group_norm_backward(Tensor grad, Tensor input, Tensor coefficients, {_PARAMETERS},"
    " *, int groups, str activation, int[] needs) -> (Tensor, Tensor?, Tensor?)",
):
    """The gradients of those among `input`, `weight` and `bias` that it `needs`.

    The first may be None too. DTensor takes no op whose schema says so of its first result.
    """

    def __init__(
        self,
        grad: Tensor,
        source: Tensor,
        coefficients: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        groups: int,
        activation: str,
        needs: list[int],
    ) -> None:
        super().__init__(source, weight, bias, groups, activation)
        self.grad, self.coefficients, self.needs = grad, coefficients, needs
        check_tensor("grad", grad, source.device, (source.dtype,), source.shape)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = _by_batch(given)
        outputs = zip((letters["input"], ".", "."), given.needs, strict=True)
        return Sharding(letters, [x if needed else None for x, needed in outputs])

    def allocate(self) -> tuple[Tensor | None, ...]:
        wanted = zip(self.parameters, self.needs[1:], strict=True)
        vectors = (
            x.new_empty(x.shape) if x is not None and needed else None for x, needed in wanted
        )
        return new_images(self.source, self.source.shape) if self.needs[0] else None, *vectors

    def reference(self) -> tuple[Tensor | None, ...]:
        if self.source.numel() == 0:
            return tuple(None if out is None else out.zero_() for out in self.allocate())
        grad, x = (widened(self.by_channel(images)) for images in (self.grad, self.source))
        coefficients = self.coefficients[..., : self.channels]
        values = reference.backward(grad, x, coefficients, self.groups, self.activation)
        pairs = zip(self.allocate(), values, strict=True)
        return tuple(None if out is None else out.copy_(x.reshape(out.shape)) for out, x in pairs)

    def launch(self) -> tuple[Tensor | None, ...]:
        if self.source.numel() == 0:
            return self.reference()
        dtype, name = dtype_name(self.source.dtype), self.activation
        summing, applying = self.sweeps(specs.GradientSums)
        out, *of_parameters = self.allocate()
        source, grad = self.readable(self.source), self.readable(self.grad)
        coefficients = self.coefficients.contiguous()
        sums = coefficients.new_empty((self.images * summing.chunks, 2, round_up(self.channels, 8)))
        tables: dict[str, Any] = {"sums": address(sums), "coefficients": address(coefficients)}
        images: dict[str, Any] = {"source": _matrix(source), "grad": _matrix(grad)}
        launch(specs.GradientSums(dtype, name, sweep=summing, **images, **tables), self.device)
        if out is not None:
            corrections = self.new_table(self.images, 2)
            tables["corrections"] = address(corrections)
            launch(specs.Corrections(sweep=summing, **self.group_fields(), **tables), self.device)
            with writing(self.by_channel(out).mT) as target:
                images["out"] = _matrix(target)
                launch(
                    specs.InputGradient(dtype, name, sweep=applying, **images, **tables),
                    self.device,
                )
        if any(self.needs[1:]):
            add_up(sums, self.channels, of_parameters)
        return out, *of_parameters


class PublicGroupNorm(
    Composite, schema=f"group_norm(Tensor input, {_PARAMETERS}, *, {_OPTIONS}) -> Tensor"
):
    @staticmethod
    def decompose(*tensors: Any, **options: Any) -> Tensor:
        return GroupNorm.op(*tensors, **options)[0]
