"""Turns the linear layers and norms of an existing model into ours."""

import inspect
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._torch_internals import has_hooks, with_parameters
from ..runtime.checks import FLOATS, HALVES
from ..specs.norm.kernels import MAX_WIDTH
from .adoption import Unsuitable, adopted, change_class, check_forward
from .modules import LayerNorm, Linear, RMSNorm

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
    """The linear layers and norms that were left alone, and why."""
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
    """Makes the linear layers and norms of `model` run our kernels.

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
    report, head = ConversionReport(), output_head(model)
    for name, module in convert_each(model, model.named_modules(), report.skipped):
        report.converted.append(name)
        if fp8 and isinstance(module, Linear):
            if module is head or is_adapter(name):
                report.without_fp8.append(name)
            else:
                module.fp8_recipe = module.fp8_recipe or "row"
    return report


def output_head(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def is_adapter(name: str) -> bool:
    return any(word in ("lora_A", "lora_B") for word in name.split("."))


def convert_each(
    model: nn.Module, modules: Iterable[tuple[str, nn.Module]], skipped: dict[str, str]
) -> Iterator[tuple[str, nn.Module]]:
    """Gives those that it has converted. `skipped` gets the reasons for the other candidates."""
    has_halves = any(isinstance(m, nn.Linear) and _dtypes(m) & {*HALVES} for m in model.modules())
    gathered = _gathered_by_fsdp(model)
    for name, module in modules:
        if not _is_candidate(module):
            continue
        try:
            _check_module(module, has_halves, module in gathered)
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
    if isinstance(module, tuple(_OURS)):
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
    if kind.forward.__module__.startswith("torch_hopper."):
        return
    is_foreign = kind.__module__.startswith("transformers")
    base = next((base for base in _OURS if kind.forward is base.forward), None)
    # Removing a parametrisation presumes the class that it made.
    if base and not parametrize.is_parametrized(module):
        _check_width(math.prod(getattr(module, "normalized_shape", ())))
        change_class(module, _OURS[base] if kind is base else adopted(kind, _OURS[base]))
    elif is_foreign and not base and kind.__name__.endswith(("RMSNorm", "LayerNorm")):
        _configure(module, kind)
        is_centred = kind.__name__.endswith("LayerNorm")
        change_class(module, adopted(kind, _AdoptedLayerNorm if is_centred else _AdoptedRMSNorm))
    else:
        raise Unsuitable(f"{kind.__name__} is a class of its own, which may compute otherwise")


class _AdoptedNorm:
    """Of a converted norm of transformers, which its old class builds."""

    _original: type[nn.Module]

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        self._original.__init__(self, *args, **keywords)
        _configure(self, self._original)


class _AdoptedRMSNorm(_AdoptedNorm, RMSNorm):
    pass


class _AdoptedLayerNorm(_AdoptedNorm, LayerNorm):
    pass


def _blank_norm(original: Any) -> nn.Module:
    """Users' pickles name this function."""
    return object.__new__(adopted(original, _AdoptedRMSNorm))


def _configure(module: Any, kind: type[nn.Module]) -> None:
    module.eps, module.weight_offset = _norm_settings(module, kind)
    module.normalized_shape, module.elementwise_affine = tuple(module.weight.shape), True
    if kind.__name__.endswith("LayerNorm") and not hasattr(module, "bias"):
        module.bias = None


def _check_width(width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise Unsuitable(f"its width is {width}, and the kernels take 1 to {MAX_WIDTH}")


def _norm_settings(module: Any, kind: type[nn.Module]) -> tuple[float, float]:
    """The epsilon and the weight's offset.

    transformers has a class for each model, and their names do not tell `w` from `1 + w`, nor
    plain norms from grouped ones. So a copy runs on made-up rows.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not isinstance(eps, float):
        raise Unsuitable("it does not consist of one weight vector and an epsilon")
    if len(inspect.signature(kind.forward).parameters) != 2:
        raise Unsuitable("its forward takes more than one argument")
    (width,) = shapes["weight"]
    _check_width(width)

    ramp = torch.linspace(0.5, 2, width, dtype=torch.float32, device="cpu")
    rows = torch.stack([ramp, -100 * ramp.flip(0), ramp * eps**0.5]).unsqueeze(0)
    stand_in = with_parameters(module, weight=ramp)
    try:
        result = kind.forward(stand_in, rows)
    except Exception as error:  # whatever another library's code raises
        raise Unsuitable(f"it does not take [batch, length, {width}] input") from error
    is_centred = kind.__name__.endswith("LayerNorm")
    norm: Any = nn.functional.layer_norm if is_centred else nn.functional.rms_norm
    for offset in (0.0,) if is_centred else (0.0, 1.0):
        expected = norm(rows, (width,), ramp + offset, eps=eps)
        if result.shape == expected.shape and torch.allclose(result, expected, 1e-4, 1e-5):
            return eps, offset
    name = "a LayerNorm" if is_centred else "an RMSNorm"
    raise Unsuitable(f"it computes something other than {name} of the last dimension")
