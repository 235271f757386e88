"""LoRA's adapters, as PEFT attaches them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.modules import has_stock_code
from ..recognition.guards import Guard
from ..recognition.operations import dropped
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable

_WIDTH, _RANK = 16, 8
_CLASSES = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")


class Adapter(NamedTuple):
    """Adds `scale * up(down(dropout(x)))`."""

    name: str
    down: Any
    up: Any
    scale: float | None
    """None where the layer's `scaling[name]` is a tensor, which a hot swap overwrites."""
    dropout: float
    """The rate in the present mode."""


def is_lora(module: nn.Module) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) in _CLASSES


def active_adapter(layer: Any, guard: Guard) -> Adapter | None:
    """None if the layer only calls its base. `Unsuitable` if it does more than add one adapter."""
    plan = recognise(layer, _recognise, guard)
    if plan is None:
        return None
    down, up = (guard.read(guard.read(layer, side), plan.name) for side in ("lora_A", "lora_B"))
    for matrix in (down, up):
        is_usual = guard.is_bare(matrix) and type(matrix) is nn.Linear
        if (
            not (is_usual and has_stock_code(nn.Linear, guard))
            or guard.read(matrix, "bias") is not None
        ):
            raise Unsuitable("its adapter is more than two matrices")
    return plan._replace(down=down, up=up)


def _recognise(trial: Trial) -> Adapter | None:
    """PEFT's 4-bit layer asks for autocast, which on a GPU leaves the trial's tensors alone."""
    trial.code.allowed_builtins.add(torch.is_autocast_enabled)
    plan = _adapter_of(trial)
    torch.set_autocast_enabled("cuda", True)
    try:
        if _adapter_of(trial) != plan:
            raise Unsuitable("it computes something else under autocast")
    finally:
        torch.set_autocast_enabled("cuda", False)
    return plan


def _adapter_of(trial: Trial) -> Adapter | None:
    layer, base = trial.module, trial.linear_map(_WIDTH, _WIDTH)
    trial.replace(layer.base_layer, base)
    maps, scales = {}, {}
    for name in trial.children(layer.lora_A).keys() & set(layer.active_adapters):
        maps[name] = trial.linear_map(_WIDTH, _RANK), trial.linear_map(_RANK, _WIDTH)
        for side, function in zip((layer.lora_A, layer.lora_B), maps[name], strict=True):
            trial.replace(side[name], function)
        trial.replace_tensor(layer.lora_A[name], "weight", by=trial.randn(_RANK, _WIDTH))
        scales[name] = scale = trial.peek(layer, "scaling", (name,))
        if isinstance(scale, Tensor) and scale.dim() == 0:
            scales[name] = trial.sample(trial.randn())
            trial.replace_tensor(layer, "scaling", (name,), by=scales[name])
    x = trial.rows(_WIDTH)
    actual = trial.run_on_rows(x, functions=["dropout"])
    rates = [operation.numbers[0] for operation in trial.functions()]
    if len(trial.calls) == 1 and not rates and trial.agree(actual, base(x)):
        return None
    if len(maps) == 1 and len(rates) <= 1:
        ((name, (down, up)),) = maps.items()
        if trial.agree(actual, base(x) + up(down(dropped(x) if rates else x)) * scales[name]):
            scale = None if isinstance(scales[name], Tensor) else float(scales[name])
            return Adapter(name, None, None, scale, float(sum(rates)))
    raise Unsuitable("it does more than add one adapter to its base")
