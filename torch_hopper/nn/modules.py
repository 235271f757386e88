"""Subclasses of PyTorch's modules, with the same arguments, parameters and state-dict keys."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional.eight_bit import fp8_linear
from ..functional.gemm import linear
from ..functional.norm import layer_norm, rms_norm
from ..ops.checks import check_choice, refuse_shape
from ..ops.fp8_linear import RECIPES


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`. With an `fp8_recipe`, it runs `fp8_linear` with that recipe."""

    fp8_recipe: str | None = None

    def __init__(self, *args: Any, fp8_recipe: str | None = None, **options: Any) -> None:
        check_choice("fp8_recipe", fp8_recipe, (None, *RECIPES))
        super().__init__(*args, **options)
        self.fp8_recipe = fp8_recipe

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8_recipe is None:
            return linear(input, self.weight, self.bias)
        return fp8_linear(input, self.weight, self.bias, recipe=self.fp8_recipe)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", fp8_recipe={self.fp8_recipe}" if self.fp8_recipe else "")


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, which scales by `weight + weight_offset`. That sum starts at 1."""

    weight_offset = 0.0

    def __init__(self, *args: Any, weight_offset: float = 0.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self.weight_offset = weight_offset
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        options = {"eps": self.eps, "weight_offset": self.weight_offset}
        return _normalise(rms_norm, self.normalized_shape, x, self.weight, **options)

    def extra_repr(self) -> str:
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + offset


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        return _normalise(layer_norm, shape, input, self.weight, self.bias, eps=self.eps)


def _normalise(
    norm: Callable[..., Tensor],
    shape: Sequence[int],
    source: Tensor,
    *parameters: Tensor | None,
    **options: Any,
) -> Tensor:
    """The ops normalise one dimension, so several are merged."""
    if source.shape[-len(shape) :] != tuple(shape):
        refuse_shape("input", source, f"ending in {list(shape)}")
    if len(shape) == 1:
        return norm(source, *parameters, **options)
    flat = (None if parameter is None else parameter.flatten() for parameter in parameters)
    return norm(source.flatten(-len(shape)), *flat, **options).view(source.shape)
