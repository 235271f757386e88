"""Gated MLPs."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.gemm.fp8_mlp import fp8_mlp
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.operations import ACTIVATION_FUNCTIONS
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable
from ..reference.gemm import activate
from ..specs.gemm.parts import GATED
from . import linears
from .linears import EMPTY_SLOT, Projection

_ops = torch.ops.hopper


class Plan(NamedTuple):
    layers: tuple[str, ...]
    """The names of the gate and the other half, or of one layer for both, and then of the last."""
    activation: str


class Mlp(NamedTuple):
    layers: tuple[Projection, ...]
    activation: str


def is_linear(module: nn.Module) -> bool:
    """Adapters' wrappers and quantised layers have these too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def _recognise(trial: Trial) -> Plan:
    trial.check_arguments()
    children = trial.children().items()
    shapes = {name: (x.in_features, x.out_features) for name, x in children if is_linear(x)}
    if len(shapes) not in (2, 3):
        raise Unsuitable("it does not consist of two or three linear layers and an activation")
    trial.choose_length(itertools.chain(*shapes.values()))
    maps = {name: trial.linear_map(*shape) for name, shape in shapes.items()}
    for name, function in maps.items():
        trial.replace(getattr(trial.module, name), function)
    for *inner, outer in itertools.permutations(shapes):
        widths = {shapes[name][0] for name in inner}
        halves = {shapes[name][1] * len(inner) for name in inner}
        if len(widths) > 1 or halves != {2 * shapes[outer][0]}:
            continue
        x = trial.rows(*widths)
        actual = trial.run(trial.call_forward, x, functions=ACTIVATION_FUNCTIONS)
        preact = torch.cat([maps[name](x) for name in inner], -1)
        for activation in GATED if len(trial.functions()) == 1 else ():
            if trial.agree(actual, maps[outer](activate(activation, preact))):
                return Plan((*inner, outer), activation)
    raise Unsuitable("it computes something other than SwiGLU, or GeGLU with tanh")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    return recognise(module, _recognise, guard, **assumed)


def describe(module: nn.Module, guard: Guard) -> Mlp | None:
    try:
        names, activation = plan_of(module, guard)
    except Unsuitable:
        return None
    return Mlp(tuple(linears.describe(guard.read(module, x), guard) for x in names), activation)


def run(mlp: Mlp, x: Tensor, residual: Tensor | None) -> Tensor:
    """For an `x` that has a `gemm_dtype`."""
    (layers, activation), x = mlp, linears.narrowed(x)
    group = linears.find_together(layers)
    if group is None:
        halves = [linears.apply(layer, x) for layer in layers[:-1]]
        gate, up = halves if len(halves) == 2 else halves[0].chunk(2, -1)
        return linears.apply(layers[-1], activate(GATED[activation], gate) * up, residual)
    inner, outer = group[:-1], group[-1]
    if recipe := linears.fp8_recipe(x, inner, [outer]):
        (gate, *others), bias = linears.joined_parameters(inner)
        tensors = gate, outer.slot[0], bias, outer.slot[1]
        return linears.added(residual, fp8_mlp(x, *tensors, activation, recipe, *others))
    if not linears.can_add(residual, x):
        return linears.added(residual, run(mlp, x, None))
    slots = *inner[0].slot, *(inner[1].slot if len(inner) == 2 else EMPTY_SLOT), *outer.slot
    return _ops._gated_mlp.default(x, residual, activation, torch.is_grad_enabled(), *slots)[0]


class FusedMlp(nn.Module):
    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        is_usual = len(args) == 1 and not keywords and linears.gemm_dtype(args[0]) is not None
        mlp = bound(self, describe) if is_usual else None
        return super().forward(*args, **keywords) if mlp is None else run(mlp, args[0], None)
