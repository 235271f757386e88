"""Linear layers, with LoRA's adapters as PEFT attaches them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch_internals import has_hooks
from ..nn.modules import Linear, has_stock_code
from ..ops.blocks.projections import SLOTS
from ..ops.gemm.fp8_linear import joined_fp8_linear
from ..recognition.attributes import original_class, runs_as_recognised
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import HALVES
from . import lora

_ops = torch.ops.hopper
EMPTY_SLOT = None, None, None, None, 1.0
# Hopper's, in attoseconds, since a graph guards on integers best: what fp8 saves on a multiply-add;
# quantising an element in both layouts; an activation's passes, which 16-bit GEMMs take in; and the
# start and the end of the further kernels around one GEMM.
_SAVED, _PER_ELEMENT, _PER_ACTIVATION, _PER_GEMM = 1230, 1_450_000, 400_000, 10**13


class Projection(NamedTuple):
    """A child in the place of a linear layer, as it is now."""

    module: Any
    base: Any = None
    """Holds the weight and the bias. None if `module` must be called."""
    adapter: lora.Adapter | None = None


class Found(NamedTuple):
    """What a projection computes in this call."""

    slot: tuple
    """The fields of an op's `Layer`."""
    base: Any
    dropout: float = 0.0
    """Of the adapter's input."""


def is_bare(module: nn.Module) -> bool:
    """Whether nobody would notice if it were not called."""
    return not has_hooks(module) and "forward" not in module.__dict__


def is_plain(tensor: Tensor | None) -> bool:
    return tensor is None or type(tensor) is nn.Parameter or type(tensor) is Tensor


def gemm_dtype(x: Tensor) -> torch.dtype | None:
    """That in which `F.linear` would multiply. None if no kernel takes it, or `x` is not plain."""
    device = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return dtype if is_plain(x) and (dtype in HALVES or not x.is_cuda) else None


def narrowed(x: Tensor) -> Tensor:
    dtype = gemm_dtype(x)
    return x if dtype is None or x.dtype == dtype else x.to(dtype)


def describe(module: Any, guard: Guard) -> Projection:
    if _is_ours(module, guard):
        return Projection(module, module)
    if lora.is_lora(module) and runs_as_recognised(module, guard):
        return Projection(module, *_describe_lora(module, guard))
    return Projection(module)


def _is_ours(module: Any, guard: Guard) -> bool:
    is_fused = issubclass(guard.kind(module), FusedLinear) and runs_as_recognised(module, guard)
    return is_fused and has_stock_code(original_class(module), guard)


def _describe_lora(module: Any, guard: Guard) -> tuple[Any, lora.Adapter | None]:
    base = guard.read(module, "base_layer")
    try:
        return (base, lora.active_adapter(module, guard)) if _is_ours(base, guard) else (None, None)
    except Unsuitable:
        return None, None


def find(projection: Projection) -> Found | None:
    """Fetches the parameters. None if the module must be called."""
    module, base, adapter = projection
    if base is None or not is_plain(weight := base.weight):
        return None
    if adapter is None:
        return Found((weight, base.bias, None, None, 1.0), base)
    down, up, scale = adapter.down.weight, adapter.up.weight, adapter.scale
    if not (is_plain(down) and is_plain(up)):
        return None
    if scale is None:
        up, scale = up * module.scaling[adapter.name], 1.0
    return Found((weight, base.bias, down, up, scale), base, adapter.dropout)


def fp8_gain(rows: int, shapes: Sequence[tuple[int, int]], gemms: int) -> int:
    """For a weight's shape, or an MLP's two. `gemms` counts the forward's and the gradients'."""
    gain = -_PER_ACTIVATION * rows * shapes[1][1] if len(shapes) > 1 else 0
    for width, in_features in shapes:
        elements = (rows + width) * in_features + (rows * width if gemms > 1 else 0)
        gain += gemms * (_SAVED * rows * width * in_features - _PER_GEMM) - _PER_ELEMENT * elements
    return gain


def fp8_recipe(x: Tensor, *groups: Sequence[Found]) -> str | None:
    """For groups of layers that share an input, if fp8 is wanted and makes them faster in all.

    Beside an adapter it does not: the two could then no longer share their passes over memory.
    """
    first, shapes = groups[0][0], []
    recipe = first.base.fp8_recipe
    if recipe is None:
        return None
    for group in groups:
        weight, bias = group[0].slot[:2]
        for slot, base, _ in group:
            is_alike = base.fp8_recipe == recipe and (slot[1] is None) == (bias is None)
            if not (is_alike and slot[0].dtype == weight.dtype) or slot[2] is not None:
                return None
        shapes.append((sum([found.slot[0].shape[0] for found in group]), weight.shape[1]))
    gemms = (3 if first.slot[0].requires_grad else 2) if first.base.training else 1
    return recipe if fp8_gain(x.numel() // max(x.shape[-1], 1), shapes, gemms) > 0 else None


def joined_parameters(group: Sequence[Found]) -> tuple[list[Tensor], Tensor | None]:
    """The weights, and one bias for all."""
    weights, biases = ([found.slot[kind] for found in group] for kind in range(2))
    return weights, biases[0] if biases[0] is None or len(group) == 1 else torch.cat(biases)


def find_together(projections: Sequence[Projection]) -> list[Found] | None:
    """If one op can run them all on one input."""
    group = []
    for projection in projections:
        found = find(projection)
        if found is None or found.dropout:
            return None
        group.append(found)
    return group


def can_add(residual: Tensor | None, x: Tensor) -> bool:
    """Whether a GEMM on `x` can add it."""
    return residual is None or residual.dtype == x.dtype or residual.dtype == torch.float32


def added(residual: Tensor | None, update: Tensor) -> Tensor:
    return update if residual is None else residual + update


def project(group: Sequence[Found], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The layers' outputs side by side, as one node of the autograd graph."""
    x = narrowed(x)
    if recipe := fp8_recipe(x, group):
        return added(residual, joined_fp8_linear(x, *joined_parameters(group), recipe, False))
    if not can_add(residual, x):
        return added(residual, project(group, x))
    dropped = F.dropout(x, group[0].dropout) if group[0].dropout else None
    slots = [field for found in group for field in found.slot]
    slots += EMPTY_SLOT * (SLOTS - len(group))
    return _ops._project.default(x, residual, dropped, *slots)[0]


def apply(projection: Projection, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + module(x)`, for any module."""
    found = find(projection) if gemm_dtype(x) else None
    return added(residual, projection.module(x)) if found is None else project([found], x, residual)


class FusedLinear(Linear):
    """It takes fp8 only where that is faster, and leaves what no kernel takes to PyTorch."""

    def forward(self, input: Tensor) -> Tensor:
        if self.is_patched() or not gemm_dtype(input) or not is_plain(weight := self.weight):
            return self._original.forward(self, input)
        return project([Found((weight, self.bias, None, None, 1.0), self)], input)


class FusedLora(nn.Module):
    """For an adapted layer that no fused block runs."""

    def forward(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        parts = None if args or keywords or not gemm_dtype(x) else bound(self, _describe_lora)
        found = None if parts is None else find(Projection(self, *parts))
        return super().forward(x, *args, **keywords) if found is None else project([found], x)
