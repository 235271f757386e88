"""Subclasses of PyTorch's modules, with the same arguments, parameters and state-dict keys.

`convert` gives a module one of these classes without running `__init__`. So `__init__` sets
`is_converted` to False, and `restore` leaves such a module its class.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional.eight_bit import fp8_linear
from ..functional.gemm import linear
from ..functional.norm import layer_norm, rms_norm
from ..ops.gemm.fp8_linear import RECIPES
from ..recognition.attributes import home_of
from ..recognition.guards import Guard
from ..runtime.checks import check_choice, refuse_shape

_FUNCTIONS: dict[Any, str] = {
    torch.nn.Linear: "linear",
    torch.nn.RMSNorm: "rms_norm",
    torch.nn.LayerNorm: "layer_norm",
}


def _if_pytorchs(function: Any) -> Any:
    return function if home_of(function).startswith("torch.") else None


_STOCK = {
    kind: (_if_pytorchs(kind.forward), _if_pytorchs(getattr(F, name)))
    for kind, name in _FUNCTIONS.items()
}
"""The code that our kernels stand in for. Where a user has patched it, the patch runs."""
_LINEAR, _RMS_NORM, _LAYER_NORM = _STOCK.values()


def has_stock_code(kind: Any, guard: Guard) -> bool:
    """Whether this class runs the unpatched code of PyTorch's linear layer, or of a norm."""
    base = next((base for base in _STOCK if issubclass(kind, base)), None)
    if base is None:
        return False
    return (guard.attribute(kind, "forward"), guard.attribute(F, _FUNCTIONS[base])) == _STOCK[base]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`: [..., in_features] -> [..., out_features].

    Args:
        in_features, out_features: the weight is [out_features, in_features].
        bias: whether there is an [out_features] bias.
        device, dtype: those of the parameters. fp32 is multiplied with fp32's accuracy.
        fp8_recipe: if given, the layer runs `fp8_linear` with this recipe.

    Example:
        >>> layer = Linear(512, 2048, device="cuda", dtype=torch.bfloat16)
        >>> out = layer(torch.randn(8, 512, device="cuda", dtype=torch.bfloat16))
    """

    fp8_recipe: str | None = None
    _original: Any = torch.nn.Linear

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
        self.fp8_recipe, self.is_converted = fp8_recipe, False

    def is_patched(self) -> bool:
        """Whether PyTorch's linear layer has been made to compute something else."""
        return self._original.forward is not _LINEAR[0] or F.linear is not _LINEAR[1]

    def forward(self, input: Tensor) -> Tensor:
        if self.is_patched():
            return super().forward(input)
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
    _original: Any = torch.nn.RMSNorm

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
        self.weight_offset, self.is_converted = weight_offset, False
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        is_patched = self._original.forward is not _RMS_NORM[0] or F.rms_norm is not _RMS_NORM[1]
        if is_patched and not self.weight_offset:
            return super().forward(x)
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

    _original: Any = torch.nn.LayerNorm

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.is_converted = False

    def forward(self, input: Tensor) -> Tensor:
        if self._original.forward is not _LAYER_NORM[0] or F.layer_norm is not _LAYER_NORM[1]:
            return super().forward(input)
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
