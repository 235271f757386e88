"""Turns the linear layers and norms of an existing model into ours."""

import inspect
import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from .._torch_internals import with_parameters
from ..ops.checks import FLOATS, HALVES
from ..specs.norm import MAX_WIDTH
from .modules import LayerNorm, Linear, RMSNorm

_OURS: dict[type, type[nn.Module]] = {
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
    """The converted output heads, which keep 16-bit products although fp8 was asked for."""

    def __str__(self) -> str:
        lines = [f"Converted {len(self.converted)} modules."]
        lines += [f"Kept {name} in 16 bits: it is the output head." for name in self.without_fp8]
        lines += [f"Left {name or 'the model'} alone: {why}." for name, why in self.skipped.items()]
        return "\n".join(lines)


class _Unconvertible(Exception):
    """Its message is the reason."""


def convert(model: nn.Module, fp8: bool = False) -> ConversionReport:
    """Makes the linear layers and norms of `model` run our kernels.

    Each module changes its class and stays the same object, so its parameters, its hooks and all
    references to it survive. It also stays an instance of its old class, whose name it keeps.

    Args:
        model: is changed in place. It may be on the meta device, but not yet sharded or quantised.
        fp8: makes all linear layers but the output head use `fp8_linear`.

    Returns:
        The modules that were converted, and those that were left alone, with the reasons.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 256))
        >>> torch_hopper.convert(model).converted
        ['0', '1']
    """
    report = ConversionReport()
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    has_halves = any(isinstance(m, nn.Linear) and _dtypes(m) & {*HALVES} for m in model.modules())
    for name, module in model.named_modules():
        if not _is_candidate(module):
            continue
        try:
            _check_module(module, has_halves)
            _swap(module)
        except _Unconvertible as reason:
            report.skipped[name] = str(reason)
            continue
        report.converted.append(name)
        if fp8 and isinstance(module, Linear):
            if module is head:
                report.without_fp8.append(name)
            else:
                module.fp8_recipe = module.fp8_recipe or "row"
    return report


def _dtypes(module: nn.Module) -> set[torch.dtype]:
    return {parameter.dtype for parameter in module.parameters()}


def _is_candidate(module: nn.Module) -> bool:
    if isinstance(module, tuple(_OURS)):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(word in type(module).__name__ for word in _LOOKALIKES)


def _check_module(module: nn.Module, has_halves: bool) -> None:
    if "forward" in vars(module):
        raise _Unconvertible("its forward has been replaced on the instance")
    for parameter in module.parameters():
        if type(parameter) is not nn.Parameter:
            kind = type(parameter).__name__
            raise _Unconvertible(f"it holds a {kind}; convert before sharding or quantising")
        if parameter.dtype not in FLOATS:
            raise _Unconvertible(f"no kernel takes {parameter.dtype}")
    if isinstance(module, nn.Linear) and has_halves and _dtypes(module) == {torch.float32}:
        raise _Unconvertible("it is kept in fp32 among 16-bit layers, and no kernel takes that")


def _swap(module: Any) -> None:
    kind: Any = type(module)
    if kind in _OURS.values() or kind.__base__ is _AdoptedRMSNorm:
        return
    if kind in _OURS:
        _check_width(math.prod(getattr(module, "normalized_shape", ())))
        module.__class__ = _OURS[kind]
    elif kind.__module__.startswith("transformers") and kind.__name__.endswith("RMSNorm"):
        _configure(module, kind)
        module.__class__ = _adopted(kind)
    else:
        raise _Unconvertible(f"{kind.__name__} is a class of its own, which may compute otherwise")


class _AdoptedRMSNorm(RMSNorm):
    """The first base of a converted norm of transformers. The second is the norm's old class."""

    _original: type[nn.Module]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._original.__init__(self, *args, **keywords)
        _configure(self, self._original)

    def __reduce__(self) -> tuple:
        """Pickle cannot find a class that was made at run time, but it finds the old one."""
        return _blank_norm, (self._original,), self.__getstate__()


@cache
def _adopted(original: type[nn.Module]) -> Any:
    """Libraries know a norm by its class or that class's name, as when they initialise weights."""
    return type(original.__name__, (_AdoptedRMSNorm, original), {"_original": original})


def _blank_norm(original: Any) -> nn.Module:
    """Users' pickles name this function."""
    return object.__new__(_adopted(original))


def _configure(module: Any, kind: type[nn.Module]) -> None:
    module.eps, module.weight_offset = _rms_norm_settings(module, kind)
    module.normalized_shape, module.elementwise_affine = tuple(module.weight.shape), True


def _check_width(width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise _Unconvertible(f"its width is {width}, and the kernels take 1 to {MAX_WIDTH}")


def _rms_norm_settings(module: Any, kind: type[nn.Module]) -> tuple[float, float]:
    """The epsilon and the weight's offset.

    transformers has a class for each model, and their names do not tell `w` from `1 + w`, nor
    plain norms from grouped ones. So a copy runs on made-up rows.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not isinstance(eps, float):
        raise _Unconvertible("it does not consist of one weight vector and an epsilon")
    if len(inspect.signature(kind.forward).parameters) != 2:
        raise _Unconvertible("its forward takes more than one argument")
    (width,) = shapes["weight"]
    _check_width(width)

    ramp = torch.linspace(0.5, 2, width, dtype=torch.float32, device="cpu")
    rows = torch.stack([ramp, -100 * ramp.flip(0), ramp * eps**0.5]).unsqueeze(0)
    stand_in = with_parameters(module, weight=ramp)
    try:
        result = kind.forward(stand_in, rows)
    except (RuntimeError, ValueError, IndexError) as error:
        raise _Unconvertible(f"it does not take [batch, length, {width}] input") from error
    for offset in (0.0, 1.0):
        expected = nn.functional.rms_norm(rows, (width,), ramp + offset, eps)
        if result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-4):
            return eps, offset
    raise _Unconvertible("it computes something other than an RMSNorm of the last dimension")
