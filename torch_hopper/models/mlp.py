"""Gated MLPs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks.linear import gemm_dtype
from ..blocks.mlp import Mlp, feed_forward
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.operations import ACTIVATION_FUNCTIONS
from ..recognition.recognise import recognise
from ..recognition.trial import Map, Trial
from ..recognition.verdicts import Unsuitable
from ..reference.gemm import activate
from ..specs.gemm.parts import GATED
from . import linears
from .linears import Projection
from .parameters import Fetch


class Plan(NamedTuple):
    layers: tuple[str, ...]
    """The names of the gate and the other half, or of one layer for both, and then of the last."""
    activation: str


class Description(NamedTuple):
    layers: tuple[Projection, ...]
    activation: str


def is_linear(module: nn.Module) -> bool:
    """Adapters' wrappers and quantised layers have these too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def replace_layers(trial: Trial, shapes: Mapping[str, Sequence[int]]) -> dict[str, Map]:
    """The cheap maps that now stand for the children of these names."""
    trial.choose_length(itertools.chain(*shapes.values()))
    maps = {name: trial.linear_map(*shape) for name, shape in shapes.items()}
    for name, function in maps.items():
        trial.replace(getattr(trial.module, name), function)
    return maps


def _recognise(trial: Trial) -> Plan:
    trial.check_arguments()
    children = trial.children().items()
    shapes = {name: (x.in_features, x.out_features) for name, x in children if is_linear(x)}
    if len(shapes) not in (2, 3):
        raise Unsuitable("it does not consist of two or three linear layers and an activation")
    maps = replace_layers(trial, shapes)
    for *inner, outer in itertools.permutations(shapes):
        widths = {shapes[name][0] for name in inner}
        halves = {shapes[name][1] * len(inner) for name in inner}
        if len(widths) > 1 or halves != {2 * shapes[outer][0]}:
            continue
        x = trial.rows(*widths)
        actual = trial.run_on_rows(x, functions=ACTIVATION_FUNCTIONS)
        preact = torch.cat([maps[name](x) for name in inner], -1)
        for activation in GATED if len(trial.functions()) == 1 else ():
            if trial.agree(actual, maps[outer](activate(activation, preact))):
                return Plan((*inner, outer), activation)
    raise Unsuitable("it computes something other than SwiGLU, or GeGLU with tanh")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    return recognise(module, _recognise, guard, **assumed)


def describe(module: nn.Module, guard: Guard) -> Description | None:
    try:
        names, activation = plan_of(module, guard)
    except Unsuitable:
        return None
    return Description(
        tuple(linears.describe(guard.read(module, x), guard) for x in names), activation
    )


def why_not_one_op(module: nn.Module) -> str | None:
    """As it is now, for a module that has a plan."""
    mlp = describe(module, Guard())
    if mlp is None:
        return "a part of it has hooks"
    names = {child: name for name, child in module.named_children()}
    if called := [names[layer.module] for layer in mlp.layers if layer.base is None]:
        return f"it has to call {', '.join(called)}"
    rates = {layer.adapter.dropout for layer in mlp.layers if layer.adapter is not None}
    return "its adapters differ in their dropout" if len(rates) > 1 else None


def block_of(mlp: Description, fetch: Fetch = getattr) -> Mlp:
    *inner, outer = [linears.block_of(layer, fetch) for layer in mlp.layers]
    return Mlp(tuple(inner), outer, mlp.activation)


class FusedMlp(nn.Module):
    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        is_usual = len(args) == 1 and not keywords and gemm_dtype(args[0]) is not None
        mlp = bound(self, describe) if is_usual else None
        if mlp is None:
            return super().forward(*args, **keywords)
        return feed_forward(block_of(mlp), args[0])
