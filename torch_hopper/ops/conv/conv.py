"""`conv`, and the ops of its gradients."""

import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...reference import conv as reference
from ...reference.conv import Options
from ...reference.gemm import activate
from ...runtime.autocast import Autocast
from ...runtime.checks import (
    HALVES,
    check_choice,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.declarations import Checkpoint, Composite
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.conv.geometry import BOX
from ...specs.gemm.parts import UNGATED
from ..gemm.fp8_linear import saves_of
from ..gemm.gemm import OUT_DTYPE, check_addend
from . import implicit, patches
from .images import new_images, pixels_of, writing

Option = int | Sequence[int]
_TENSORS = "Tensor input, Tensor weight, Tensor? bias=None, Tensor? residual=None"
_WINDOW = "int[] stride, int[] padding, int[] dilation"
"""In the private ops, `padding` has all dimensions' before, and then all dimensions' after."""
_MOST_PIXELS = 2**24
"""Of a stride, a padding or a dilation. The kernels' coordinates have 32 bits."""


def output_size(size: int, taps: int, stride: int, before: int, after: int, dilation: int) -> int:
    return (size + before + after - (taps - 1) * dilation - 1) // stride + 1


def _letters(given: Any) -> dict[str, str]:
    """The batch and the filters can be split."""
    whole = "." * (given.input.ndim - 2)
    out = "bn" + whole
    inputs = {"input": "b." + whole, "weight": "n." + whole, "bias": "n"}
    return inputs | {"residual": out, "grad": out}


class Convolution(Call):
    """What a convolution and its gradients have in common."""

    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        scale: Sequence[int] = (1, 1, 1),
    ) -> None:
        self.source, self.weight, self.device, rank = source, weight, source.device, len(stride)
        self.options = Options(stride, padding[:rank], padding[rank:], dilation)
        self.taps = weight.shape[2:]
        check_tensor("input", source, source.device, floats_on(source.device, HALVES))
        check_tensor("weight", weight, source.device, (source.dtype,))
        if source.dim() != weight.dim() or source.shape[1] != weight.shape[1]:
            refuse_shape("input", source, f"[batch, {weight.shape[1]}] and {rank} more sizes")
        if not all(self.taps):
            refuse_shape("weight", weight, "of at least one tap")
        scaled = map(operator.mul, source.shape[2:], scale)
        sizes = list(map(output_size, scaled, self.taps, *self.options))
        for dim, size in enumerate(sizes):
            if size < 1 and source.shape[2 + dim] != 0:
                refuse_shape("input", source, "at least as large as the window, once it is padded")
            sizes[dim] = size if size >= 1 else 0
        self.out_shape = source.shape[0], weight.shape[0], *sizes

    def flops(self) -> int:
        return 2 * math.prod(self.out_shape) * math.prod(self.weight.shape[1:])

    @property
    def is_empty(self) -> bool:
        return self.source.numel() == 0 or self.weight.numel() == 0

    @property
    def is_linear_layer(self) -> bool:
        """Patches of many channels are left to the implicit GEMM, which copies nothing."""
        stride, before, after, dilation = self.options
        tiles = tuple(stride) == self.taps and not any((*before, *after)) and {*dilation} == {1}
        return tiles and (self.weight.shape[1] < BOX or math.prod(self.taps) == 1)

    def plain_result(self, source: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
        """The convolution and its bias, by the reference."""
        if self.is_empty:
            result = torch.zeros_like(like)
        else:
            result = reference.conv(source, self.weight, self.options)
        return result if bias is None else result + reference.per_channel(bias.contiguous(), like)


class Conv(
    Convolution,
    schema=f"_conv({_TENSORS}, *, {_WINDOW}, str activation, bool save_preact)"
    " -> (Tensor out, Tensor? preact)",
):
    autocast = Autocast(("input", "weight"), master_weight="weight")

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        activation: str,
        save_preact: bool,
        **window: Sequence[int],
    ) -> None:
        super().__init__(source, weight, **window)
        self.bias, self.residual, self.activation = bias, residual, activation
        self.saves = save_preact and activation != "none"
        check_choice("activation", activation, ("none", *UNGATED))
        check_addend("bias", bias, source, weight.shape[:1])
        check_addend("residual", residual, source, self.out_shape)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters, saves = _letters(given), given.save_preact and given.activation != "none"
        return Sharding(letters, [letters["grad"], letters["grad"] if saves else None])

    def allocate(self) -> tuple[Tensor, Tensor | None]:
        out = new_images(self.source, self.out_shape)
        return out, new_images(self.source, self.out_shape) if self.saves else None

    def reference(self) -> tuple[Tensor, Tensor | None]:
        out, saved = self.allocate()
        preact = self.plain_result(self.source, self.bias, out)
        result = activate(self.activation, preact)
        out.copy_(result if self.residual is None else result + self.residual)
        return out, None if saved is None else saved.copy_(preact)

    def launch(self) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return self.reference()
        out, preact = self.allocate()
        if self.is_linear_layer and self.activation == "none":
            patches.forward(self.source, self.weight, self.bias, self.residual, out)
            return out, preact
        residual = None if self.residual is None else pixels_of(self.residual)
        inputs = pixels_of(self.source), pixels_of(self.weight), self.bias, residual
        with (
            writing(pixels_of(out)) as target,
            nullcontext() if preact is None else writing(pixels_of(preact)) as saved,
        ):
            implicit.forward(
                *inputs, implicit.axes_of(self.options), self.activation, target, saved
            )
        return out, preact


class Gradient(Convolution):
    def __init__(self, grad: Tensor, source: Tensor, weight: Tensor, **window: Any) -> None:
        super().__init__(source, weight, **window)
        self.grad = grad
        check_tensor("grad", grad, source.device, (source.dtype,), self.out_shape)


class InputGradient(
    Gradient,
    schema=f"_conv_input_gradient(Tensor grad, Tensor input, Tensor weight, *, {_WINDOW})"
    " -> Tensor",
):
    """Of `input`, it reads only the shape."""

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = _letters(given)
        return Sharding(letters, [letters["input"]])

    def allocate(self) -> Tensor:
        return new_images(self.source, self.source.shape)

    def reference(self) -> Tensor:
        if self.is_empty:
            return self.allocate().zero_()
        tensors = self.grad, self.source, self.weight
        return self.allocate().copy_(reference.input_gradient(*tensors, self.options))

    def launch(self) -> Tensor:
        if self.is_empty:
            return self.reference()
        out = self.allocate()
        if self.is_linear_layer:
            patches.input_gradient(self.grad, self.weight, out)
            return out
        with writing(pixels_of(out)) as target:
            axes = implicit.axes_of(self.options)
            implicit.input_gradient(pixels_of(self.grad), pixels_of(self.weight), axes, target)
        return out


class ParameterGradients(
    Gradient,
    schema="_conv_parameter_gradients(Tensor grad, Tensor input, Tensor weight, Tensor? bias=None,"
    f" *, {_WINDOW}, {OUT_DTYPE}) -> (Tensor grad_weight, Tensor? grad_bias)",
):
    """Of `weight` and `bias`, it reads only the shapes and dtypes. `out_dtype` is the weight's."""

    def __init__(
        self,
        grad: Tensor,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        **window: Sequence[int],
    ) -> None:
        super().__init__(grad, source, weight, **window)
        self.bias, self.dtype = bias, out_dtype or weight.dtype

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = _letters(given)
        return Sharding(letters, [letters["weight"], None if given.bias is None else "n"])

    def allocate(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.weight, self.bias
        new = weight.new_empty if self.is_linear_layer else partial(new_images, weight)
        return new(weight.shape, dtype=self.dtype), None if bias is None else bias.new_empty(
            bias.shape
        )

    def reference(self) -> tuple[Tensor, Tensor | None]:
        of_weight, of_bias = self.allocate()
        if self.is_empty:
            of_weight.zero_()
        else:
            tensors = self.grad, self.source, self.weight
            of_weight.copy_(reference.weight_gradient(*tensors, self.options))
        if of_bias is not None:
            of_bias.copy_(reference.channel_sums(self.grad))
        return of_weight, of_bias

    def launch(self) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return self.reference()
        of_weight, of_bias = self.allocate()
        if self.is_linear_layer:
            patches.parameter_gradients(self.grad, self.source, of_weight, of_bias)
        else:
            grad, source, out = map(pixels_of, (self.grad, self.source, of_weight))
            implicit.parameter_gradients(grad, source, implicit.axes_of(self.options), out, of_bias)
        return of_weight, of_bias


def _for_each_dimension(name: str, value: Option, rank: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    are_valid = all(
        isinstance(x, int | torch.SymInt) and least <= x <= _MOST_PIXELS for x in values
    )
    if len(values) not in (1, rank) or not are_valid:
        refuse(name, value, f"an integer from {least} to 2^24, or {rank} of them")
    return list(map(int, values)) * (rank // len(values))


def window_of(
    taps: Sequence[int], stride: Option, padding: Option | str, dilation: Option
) -> dict[str, list[int]]:
    """PyTorch's options, as the private ops take them."""
    stride = _for_each_dimension("stride", stride, len(taps), 1)
    dilation = _for_each_dimension("dilation", dilation, len(taps), 1)
    if not isinstance(padding, str):
        padding = 2 * _for_each_dimension("padding", padding, len(taps), 0)
        return {"stride": stride, "padding": padding, "dilation": dilation}
    check_choice("padding", padding, ("valid", "same"))
    if padding == "same" and {*stride} != {1}:
        refuse("stride", stride, "1 where padding is 'same'")
    totals = [(padding == "same") * (n - 1) * step for n, step in zip(taps, dilation, strict=True)]
    padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return {"stride": stride, "padding": padding, "dilation": dilation}


def convolve(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: dict[str, list[int]],
    activation: str,
) -> Tensor:
    saves = activation != "none" and saves_of(source, weight, bias)
    tensors = source, weight, bias, residual
    return Conv.op(*tensors, **window, activation=activation, save_preact=saves)[0]


def conv(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    activation: str = "none",
) -> Tensor:
    if weight.dim() not in (3, 4, 5):
        refuse_shape("weight", weight, "[out_channels, in_channels] and 1 to 3 more sizes")
    window = window_of(weight.shape[2:], stride, padding, dilation)
    if source.dim() != weight.dim() - 1:
        return convolve(source, weight, bias, residual, window, activation)
    residual = None if residual is None else residual[None]
    return convolve(source[None], weight, bias, residual, window, activation)[0]


class PublicConv(
    Composite,
    schema=f"conv({_TENSORS}, *, int[1] stride=1, int[1] padding=0,"
    ' int[1] dilation=1, str activation="none") -> Tensor',
):
    decompose = conv
