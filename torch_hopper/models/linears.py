"""Linear layers, with LoRA's adapters as PEFT attaches them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch_internals import has_hooks
from ..blocks import linear
from ..blocks.float32_rule import gains_in_float32
from ..blocks.linear import AnyLinear, gemm_dtype, is_plain, project
from ..functional import gemm
from ..nn.modules import Linear, has_stock_code
from ..recognition.attributes import original_class, runs_as_recognised
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from . import lora, quantized_linears
from .parameters import Fetch, guard_places, is_taken


class Projection(NamedTuple):
    """A child in the place of a linear layer, as it is now."""

    module: Any
    base: Any = None
    """Holds the weight and the bias. None if `module` must be called."""
    adapter: lora.Adapter | None = None
    fp8_recipe: str | None = None
    is_training: bool = True
    layout: quantized_linears.Layout | None = None
    """Of a quantised weight."""


def is_bare(module: nn.Module) -> bool:
    """Whether nobody would notice if it were not called."""
    return not has_hooks(module) and "forward" not in module.__dict__


def describe(module: Any, guard: Guard) -> Projection:
    if settings := _settings(module, guard):
        return Projection(module, module, None, *settings)
    if lora.is_lora(module) and runs_as_recognised(module, guard):
        return Projection(module, *_describe_lora(module, guard))
    return Projection(module)


def _settings(base: Any, guard: Guard) -> tuple:
    """The last fields of its `Projection`. Nothing if it must be called."""
    if issubclass(guard.kind(base), quantized_linears.FusedQuantizedLinear):
        layout = runs_as_recognised(base, guard) and quantized_linears.describe(base, guard)
        return (None, True, layout) if layout else ()
    if not _is_ours(base, guard):
        return ()
    guard_places(base, guard, "bias")
    recipe = guard.read(base, "fp8_recipe")
    return recipe, recipe is None or guard.read(base, "training")


def _is_ours(module: Any, guard: Guard) -> bool:
    is_fused = issubclass(guard.kind(module), FusedLinear) and runs_as_recognised(module, guard)
    return is_fused and has_stock_code(original_class(module), guard)


def _describe_lora(module: Any, guard: Guard) -> tuple:
    """The fields of its `Projection` after the first."""
    base = guard.read(module, "base_layer")
    if not (settings := _settings(base, guard)):
        return ()
    try:
        adapter = lora.active_adapter(module, guard)
    except Unsuitable:
        return ()
    for matrix in (adapter.down, adapter.up) if adapter else ():
        guard_places(matrix, guard)
    return base, adapter, *settings


def adapters_are_fused(module: Any) -> bool:
    return bool(_describe_lora(module, Guard()))


def block_of(projection: Projection, fetch: Fetch = getattr) -> AnyLinear:
    """The module itself, if it must be called."""
    module, base, adapter, recipe, is_training, layout = projection
    if layout is not None:
        weight, bias = quantized_linears.parameters_of(base, layout, fetch)
    elif base is not None and is_taken(weight := fetch(base, "weight")):
        bias = fetch(base, "bias")
    else:
        return module
    term = None
    if adapter is not None:
        down, up, scale = fetch(adapter.down, "weight"), fetch(adapter.up, "weight"), adapter.scale
        # A scale that is a tensor has no place among the parameters.
        if not (is_taken(down) and is_taken(up)) or (scale is None and not is_plain(up)):
            return module
        factor = module.scaling[adapter.name] if scale is None else scale
        term = linear.Adapter(down, up, factor, adapter.dropout)
    return linear.Linear(weight, bias, term, recipe, is_training)


class FusedLinear(Linear):
    """It takes fp8 only where that is faster, and leaves what no kernel takes to PyTorch."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_patched() and is_plain(weight := self.weight):
            if gemm_dtype(input):
                layer = linear.Linear(weight, self.bias, None, self.fp8_recipe, self.training)
                return project([layer], input)
            if gains_in_float32(input, weight):
                return gemm.linear(input, weight, self.bias)
        return self._original.forward(self, input)


class FusedLora(nn.Module):
    """For an adapted layer that no fused block runs."""

    def forward(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        parts = None if args or keywords or not gemm_dtype(x) else bound(self, _describe_lora)
        if parts is not None and isinstance(
            block := block_of(Projection(self, *parts)), linear.Linear
        ):
            return project([block], x)
        return super().forward(x, *args, **keywords)
