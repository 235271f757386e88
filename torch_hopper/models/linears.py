"""Linear layers, with LoRA's adapters as PEFT attaches them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_internals import children_of, has_hooks
from ..nn.modules import Linear
from ..ops.blocks.projections import SLOTS
from ..ops.gemm.fp8_linear import joined_fp8_linear
from ..runtime.checks import HALVES

_ops = torch.ops.hopper
EMPTY_SLOT = None, None, None, None, 1.0
# Hopper's, in attoseconds, since a graph guards on integers best: what fp8 saves on a multiply-add;
# quantising an element in both layouts; an activation's passes, which 16-bit GEMMs take in; and the
# start and the end of the further kernels around one GEMM.
_SAVED, _PER_ELEMENT, _PER_ACTIVATION, _PER_GEMM = 1230, 1_450_000, 400_000, 10**13


class Found(NamedTuple):
    """What a module computes in this call."""

    slot: tuple
    """The fields of an op's `Layer`."""
    base: Any
    dropout: nn.Module | None = None
    """Of the adapter's input, if it drops anything."""


def is_bare(module: nn.Module) -> bool:
    """Whether nobody would notice if it were not called."""
    return not has_hooks(module) and "forward" not in module.__dict__


def is_plain(tensor: Tensor | None) -> bool:
    return tensor is None or type(tensor) is nn.Parameter or type(tensor) is Tensor


def is_lora(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def gemm_dtype(x: Tensor) -> torch.dtype | None:
    """That in which `F.linear` would multiply. None if no kernel takes it, or `x` is not plain."""
    device = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return dtype if is_plain(x) and (dtype in HALVES or not x.is_cuda) else None


def narrowed(x: Tensor) -> Tensor:
    dtype = gemm_dtype(x)
    return x if dtype is None or x.dtype == dtype else x.to(dtype)


def find(module: Any) -> Found | None:
    """None if the module must be called."""
    if not is_bare(module):
        return None
    if isinstance(module, FusedLinear):
        return _find_base(module)
    return _find_adapted(module) if is_lora(module) else None


def _find_base(module: Any) -> Found | None:
    weight, bias = module.weight, module.bias
    return Found((weight, bias, None, None, 1.0), module) if is_plain(weight) else None


def _find_adapted(module: Any) -> Found | None:
    children = children_of(module)
    base = children["base_layer"]
    found = _find_base(base) if isinstance(base, FusedLinear) and is_bare(base) else None
    if found is None or module.merged:
        return None
    downs = children_of(children["lora_A"])
    names = [] if module.disable_adapters else [n for n in module.active_adapters if n in downs]
    if not names:
        return found
    name = names[0]
    if len(names) > 1 or name in module.lora_variant:
        return None
    down, up = downs[name], children_of(children["lora_B"])[name]
    dropout = children_of(children["lora_dropout"])[name]
    if not (type(down) is type(up) is nn.Linear and is_bare(down) and is_bare(up)):
        return None
    adapter = down.weight, up.weight
    if up.bias is not None or not is_plain(adapter[0]):
        return None
    slot = *found.slot[:2], *adapter, float(module.scaling[name])
    return Found(slot, base, None if does_nothing(dropout) else dropout)


def does_nothing(dropout: Any) -> bool:
    is_idle = type(dropout) is nn.Dropout and (dropout.p == 0 or not dropout.training)
    return (is_idle or type(dropout) is nn.Identity) and is_bare(dropout)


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


def find_together(modules: Sequence[nn.Module]) -> list[Found] | None:
    """If one op can run them all on one input."""
    group = []
    for module in modules:
        found = find(module)
        if found is None or found.dropout is not None:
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
    dropped = None if group[0].dropout is None else group[0].dropout(x)
    slots = [field for found in group for field in found.slot]
    slots += EMPTY_SLOT * (SLOTS - len(group))
    return _ops._project.default(x, residual, dropped, *slots)[0]


def apply(module: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + module(x)`, for any module."""
    found = find(module) if gemm_dtype(x) else None
    return added(residual, module(x)) if found is None else project([found], x, residual)


class FusedLinear(Linear):
    """It takes fp8 only where that is faster, and leaves what no kernel takes to PyTorch."""

    def forward(self, input: Tensor) -> Tensor:
        found = _find_base(self) if gemm_dtype(input) else None
        return nn.Linear.forward(self, input) if found is None else project([found], input)


class FusedLora(nn.Module):
    """For an adapted layer that no fused block runs."""

    def forward(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        found = None if args or keywords or not gemm_dtype(x) else _find_adapted(self)
        return super().forward(x, *args, **keywords) if found is None else project([found], x)
