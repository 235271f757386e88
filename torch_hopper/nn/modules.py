"""Subclasses of PyTorch's modules, with the same arguments, parameters and state-dict keys."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional.eight_bit import fp8_linear
from ..functional.gemm import linear
from ..functional.norm import layer_norm, rms_norm
from ..ops.gemm.fp8_linear import RECIPES
from ..runtime.checks import check_choice, refuse_shape


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`: [..., in_features] -> [..., out_features].

    Args:
        in_features, out_features: the weight is [out_features, in_features].
        bias: whether there is an [out_features] bias.
        device, dtype: those of the parameters. On a GPU, fp32 needs autocast.
        fp8_recipe: if given, the layer runs `fp8_linear` with this recipe.

    Example:
        >>> layer = Linear(512, 2048, device="cuda", dtype=torch.bfloat16)
        >>> out = layer(torch.randn(8, 512, device="cuda", dtype=torch.bfloat16))
    """

    fp8_recipe: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        fp8_recipe: str | None = None,
    ) -> None:
        check_choice("fp8_recipe", fp8_recipe, (None, *RECIPES))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8_recipe = fp8_recipe

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8_recipe is None:
            return linear(input, self.weight, self.bias)
        return fp8_linear(input, self.weight, self.bias, recipe=self.fp8_recipe)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", fp8_recipe={self.fp8_recipe}" if self.fp8_recipe else "")


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`: [..., *normalized_shape] -> the same shape and dtype.

    Args:
        normalized_shape: the last dimensions, which are normalised together.
        eps: is added to the mean square; fp32's epsilon by default.
        elementwise_affine: whether there is a weight, of `normalized_shape`.
        device, dtype: those of the weight.
        weight_offset: the norm scales by `weight + weight_offset`, which starts at 1.

    Example:
        >>> norm = RMSNorm(512, eps=1e-6, weight_offset=1.0, device="cuda")  # as in Gemma
        >>> out = norm(torch.randn(8, 512, device="cuda"))
    """

    weight_offset = 0.0

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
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
    """`torch.nn.LayerNorm`: [..., *normalized_shape] -> the same shape and dtype.

    Args:
        normalized_shape: the last dimensions, which are normalised together.
        eps: is added to the variance.
        elementwise_affine: whether there are parameters, of `normalized_shape`.
        bias: whether a bias is among them.
        device, dtype: those of the parameters.

    Example:
        >>> out = LayerNorm(512, device="cuda")(torch.randn(8, 512, device="cuda"))
    """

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
