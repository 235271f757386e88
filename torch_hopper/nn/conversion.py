"""Turns the linear layers, norms and convolutions of an existing model into ours."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._torch_internals import has_hooks
from ..recognition.attributes import home_of
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import FLOATS, HALVES
from . import image_layers
from .adopted_norms import adopt_norm, check_width
from .adoption import adopted, change_class, check_forward
from .modules import LayerNorm, Linear, RMSNorm, has_stock_code

_OURS: dict[Any, Any] = {
    nn.Linear: Linear,
    nn.RMSNorm: RMSNorm,
    nn.LayerNorm: LayerNorm,
}
_LOOKALIKES = ("Linear", "RMSNorm", "LayerNorm", "Conv1D")


@dataclass
class ConversionReport:
    """What `convert` did, by module name. `print(report)` says it in words."""

    converted: list[str] = field(default_factory=list)
    """The modules that now run our kernels."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Those of these kinds that were left alone, and why."""
    without_fp8: list[str] = field(default_factory=list)
    """The converted output heads and adapters, which stay in 16 bits although fp8 was asked for."""

    def __str__(self) -> str:
        lines = [f"Converted {len(self.converted)} modules."]
        lines += [
            f"Kept {name} in 16 bits: it is a head or an adapter." for name in self.without_fp8
        ]
        lines += [f"Left {name or 'the model'} alone: {why}." for name, why in self.skipped.items()]
        return "\n".join(lines)


def convert(model: nn.Module, fp8: bool = False) -> ConversionReport:
    """Makes the linear layers, norms and convolutions of `model` run our kernels.

    Each module changes its class and stays the same object, so its parameters, its hooks and all
    references to it survive. It also stays an instance of its old class, whose name it keeps.

    Args:
        model: is changed in place. It may be on the meta device, but not yet quantised.
        fp8: makes all linear layers but the output head and LoRA's adapters use `fp8_linear`.

    Returns:
        The modules that were converted, and those that were left alone, with the reasons.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 256))
        >>> torch_hopper.convert(model).converted
        ['0', '1']
    """
    report, heads = ConversionReport(), output_heads(model)
    for name, module in convert_each(model, model.named_modules(), report.skipped):
        report.converted.append(name)
        if fp8 and isinstance(module, Linear):
            if module in heads or is_adapter(name):
                report.without_fp8.append(name)
            else:
                module.fp8_recipe = module.fp8_recipe or "row"
    return report


def output_heads(model: nn.Module) -> set[nn.Module]:
    """Those of all the models in it, with their descendants, since adapters wrap a head."""
    models: list[Any] = [x for x in model.modules() if hasattr(x, "get_output_embeddings")]
    heads = [x.get_output_embeddings() for x in models]
    return {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}


def is_adapter(name: str) -> bool:
    return any(word in ("lora_A", "lora_B") for word in name.split("."))


def convert_each(
    model: nn.Module, modules: Iterable[tuple[str, nn.Module]], skipped: dict[str, str]
) -> Iterator[tuple[str, nn.Module]]:
    """Gives those that it has converted. `skipped` gets the reasons for the other candidates."""
    has_halves = any(isinstance(m, nn.Linear) and _dtypes(m) & {*HALVES} for m in model.modules())
    gathered = _gathered_by_fsdp(model)
    is_channels_last = any(map(image_layers.has_channels_last, model.modules()))
    for name, module in modules:
        if not _is_candidate(module):
            continue
        try:
            _check_module(module, has_halves, module in gathered)
            if image_layers.is_image_layer(module):
                image_layers.adopt_if_faster(module, is_channels_last)
            else:
                _swap(module)
        except Unsuitable as reason:
            skipped[name] = str(reason)
        else:
            yield name, module


def _gathered_by_fsdp(model: nn.Module) -> set[nn.Module]:
    """Those that run on whole, plain parameters. Tensor parallelism would have added hooks."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    roots = [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]
    return {module for root in roots for module in root.modules() if not has_hooks(module)}


def _dtypes(module: nn.Module) -> set[torch.dtype]:
    return {parameter.dtype for parameter in module.parameters()}


def _is_candidate(module: nn.Module) -> bool:
    if isinstance(module, tuple(_OURS)) or image_layers.is_image_layer(module):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(word in type(module).__name__ for word in _LOOKALIKES)


def _check_module(module: nn.Module, has_halves: bool, is_gathered: bool) -> None:
    check_forward(module)
    for parameter in module.parameters():
        kind = type(parameter).__name__
        if type(parameter) is not nn.Parameter and not (is_gathered and kind == "DTensor"):
            raise Unsuitable(f"it holds a {kind}; convert before sharding or quantising")
        if parameter.dtype not in FLOATS:
            raise Unsuitable(f"no kernel takes {parameter.dtype}")
    if isinstance(module, nn.Linear) and has_halves and _dtypes(module) == {torch.float32}:
        raise Unsuitable("it is kept in fp32 among 16-bit layers, and no kernel takes that")


def _swap(module: Any) -> None:
    kind: Any = type(module)
    if home_of(kind.forward).startswith("torch_hopper."):
        return
    is_foreign = kind.__module__.startswith("transformers")
    base = next((base for base in _OURS if kind.forward is base.forward), None)
    if base and not has_stock_code(base, Guard()):
        raise Unsuitable(f"the code of torch.nn.{base.__name__} has been patched")
    # Removing a parametrisation presumes the class that it made.
    if base and not parametrize.is_parametrized(module):
        check_width(math.prod(getattr(module, "normalized_shape", ())))
        change_class(module, _OURS[base] if kind is base else adopted(kind, _OURS[base]))
    elif is_foreign and not base and kind.__name__.endswith(("RMSNorm", "LayerNorm")):
        adopt_norm(module)
    else:
        raise Unsuitable(f"{kind.__name__} is a class of its own, which may compute otherwise")
