"""Linear layers, each perhaps with a low-rank adapter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional.attention import new_seed
from ..ops.blocks.projections import SLOTS
from ..ops.gemm.fp8_linear import joined_fp8_linear
from ..ops.quantized.weights import SCALE_FIELDS
from ..runtime.checks import HALVES
from ..runtime.pending import Pending
from . import fp8_rule
from .quantized import QuantizedWeight

_ops = torch.ops.hopper
_EMPTY_SLOT = None, None, None, None, 1.0
_NO_MATRICES = (None,) * (1 + len(SCALE_FIELDS))


class Adapter(NamedTuple):
    """Adds `scale * dropout(x) @ down.T @ up.T`."""

    down: Tensor
    up: Tensor
    scale: float | Tensor
    dropout: float = 0.0


class Linear(NamedTuple):
    weight: Any
    """A tensor, or a `QuantizedWeight`."""
    bias: Tensor | None = None
    adapter: Adapter | None = None
    fp8_recipe: str | None = None
    """It is used only in the calls that it makes faster."""
    is_training: bool = True
    """Whether the gradients' GEMMs count in that choice."""


AnyLinear = Linear | Callable[[Tensor], Tensor]


def is_plain(tensor: Tensor | None) -> bool:
    kind = type(tensor)
    return tensor is None or kind is nn.Parameter or kind is Tensor or kind is Pending


def gemm_dtype(x: Tensor) -> torch.dtype | None:
    """That in which `F.linear` would multiply. None if no kernel takes it, or `x` is not plain."""
    device = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return dtype if is_plain(x) and (dtype in HALVES or not x.is_cuda) else None


def narrowed(x: Tensor) -> Tensor:
    dtype = gemm_dtype(x)
    return x if dtype is None or x.dtype == dtype else x.to(dtype)


def is_quantized(layer: AnyLinear) -> bool:
    return isinstance(layer, Linear) and isinstance(layer.weight, QuantizedWeight)


def input_of(layer: Linear, x: Tensor) -> Tensor:
    """In the dtype in which the layer multiplies."""
    dtype = layer.weight.dtype if isinstance(layer.weight, QuantizedWeight) else None
    return narrowed(x) if dtype is None else x.to(dtype)


def fp8_recipe(x: Tensor, *groups: Sequence[Linear]) -> str | None:
    """For groups of layers that share an input, if fp8 is wanted and makes them faster in all.

    Beside an adapter it does not: the two could then no longer share their passes over memory.
    """
    first, shapes = groups[0][0], []
    if first.fp8_recipe is None:
        return None
    for group in groups:
        for layer in group:
            is_alike = layer.weight.dtype == group[0].weight.dtype and layer.adapter is None
            is_alike = is_alike and (layer.bias is None) == (group[0].bias is None)
            if not is_alike or layer.fp8_recipe != first.fp8_recipe:
                return None
        shapes.append((sum([layer.weight.shape[0] for layer in group]), group[0].weight.shape[1]))
    gemms = (3 if first.weight.requires_grad else 2) if first.is_training else 1
    gain = fp8_rule.fp8_gain(x.numel() // max(x.shape[-1], 1), shapes, gemms)
    return first.fp8_recipe if gain > 0 else None


def joined_parameters(group: Sequence[Linear]) -> tuple[list[Tensor], Tensor | None]:
    """The weights, and one bias for all."""
    biases: list[Any] = [layer.bias for layer in group]
    is_whole = biases[0] is None or len(group) == 1
    return [layer.weight for layer in group], biases[0] if is_whole else torch.cat(biases)


def _dropout_rates(layers: Sequence[Linear]) -> list[float]:
    return [layer.adapter.dropout for layer in layers if layer.adapter is not None]


def _kind(weight: Any) -> tuple | None:
    return (weight.format, weight.dtype) if isinstance(weight, QuantizedWeight) else None


def fit_one_op(layers: Sequence[Any]) -> bool:
    if not all(isinstance(layer, Linear) for layer in layers):
        return False
    rates, kinds = _dropout_rates(layers), [_kind(layer.weight) for layer in layers]
    return all(rate == rates[0] for rate in rates) and all(kind == kinds[0] for kind in kinds)


def _slot(layer: Linear | None) -> tuple:
    if layer is None:
        return _EMPTY_SLOT
    if layer.adapter is None:
        return layer.weight, layer.bias, None, None, 1.0
    down, up, scale, _ = layer.adapter
    if isinstance(scale, Tensor):  # which an op's schema does not take
        up, scale = up * scale, 1.0
    return layer.weight, layer.bias, down, up, scale


def op_arguments(slots: Sequence[Any], x: Tensor) -> tuple[list, dict[str, Any]]:
    """The last arguments and the options of a block's op. The first slot is not empty."""
    arguments = [field for layer in slots for field in _slot(layer)]
    rates = _dropout_rates([layer for layer in slots if layer is not None])
    options: dict[str, Any] = {"dropout_p": rates[0]} if rates and rates[0] else {}
    seed = new_seed(x, rates[0]) if options else None
    if not is_quantized(slots[0]):
        return [*arguments, seed] if options else arguments, options
    arguments.append(seed)
    for index, layer in enumerate(slots):
        data, *scales = _NO_MATRICES if layer is None else layer.weight.matrices()
        arguments[index * len(_EMPTY_SLOT)] = data
        arguments += scales
    return arguments, {**options, "format": slots[0].weight.format}


def can_add(residual: Tensor | None, x: Tensor) -> bool:
    """Whether a GEMM on `x` can add it."""
    return residual is None or residual.dtype == x.dtype or residual.dtype == torch.float32


def added(residual: Tensor | None, update: Tensor) -> Tensor:
    return update if residual is None else residual + update


def project(group: Sequence[Linear], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The outputs of layers that `fit_one_op`, side by side."""
    dtype, x = x.dtype, input_of(group[0], x)
    if x.dtype != dtype and is_quantized(group[0]):
        return added(residual, project(group, x).to(dtype))
    if not can_add(residual, x):
        return added(residual, project(group, x))
    if recipe := fp8_recipe(x, group):
        return joined_fp8_linear(x, *joined_parameters(group), recipe, False, residual)
    arguments, options = op_arguments([*group, *[None] * (SLOTS - len(group))], x)
    op = _ops._quantized_project if "format" in options else _ops._project
    return op.default(x, residual, None, *arguments, **options)[0]


def apply(layer: AnyLinear, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + layer(x)`."""
    return project([layer], x, residual) if isinstance(layer, Linear) else added(residual, layer(x))
