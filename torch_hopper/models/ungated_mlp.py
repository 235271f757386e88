"""MLPs of two layers around an activation, perhaps with dropout at their end."""

import itertools
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..blocks import linear
from ..blocks.mlp import Mlp, feed_forward
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.operations import ACTIVATION_FUNCTIONS, dropped
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable
from ..reference.gemm import activate
from ..specs.gemm.parts import UNGATED
from . import linears, transposed_linears
from .linears import Projection
from .mlp import is_linear, replace_layers


class Plan(NamedTuple):
    layers: tuple[str, ...]
    """Their names, in the order of their calls."""
    activation: str
    dropout: float
    """The rate in the present mode."""


class Description(NamedTuple):
    plan: Plan
    layers: tuple[Projection | nn.Module, ...]
    """A transposed layer stands for itself."""


def _shape(layer: Any) -> tuple[int, ...] | None:
    """Its in_features and out_features."""
    if isinstance(layer, transposed_linears.FusedTransposedLinear):
        return tuple(layer.weight.shape)
    return (layer.in_features, layer.out_features) if is_linear(layer) else None


def is_candidate(module: nn.Module) -> bool:
    """It has two layers, of which one reads as many features as the other makes."""
    shapes = [shape for shape in map(_shape, module.children()) if shape is not None]
    return len(shapes) == 2 and any(a[1] == b[0] for a, b in itertools.permutations(shapes))


def _recognise(trial: Trial) -> Plan:
    trial.check_arguments()
    shapes = {}
    for name, child in trial.children().items():
        if isinstance(child, transposed_linears.FusedTransposedLinear):
            shapes[name] = trial.peek(child, "weight").shape
        elif is_linear(child):
            shapes[name] = child.in_features, child.out_features
    maps = replace_layers(trial, shapes)
    objection = Unsuitable("it computes something other than two layers around a usual activation")
    for inner, outer in itertools.permutations(shapes) if len(shapes) == 2 else ():
        if shapes[inner][1] != shapes[outer][0]:
            continue
        x = trial.rows(shapes[inner][0])
        try:
            actual = trial.run_on_rows(x, functions=(*ACTIVATION_FUNCTIONS, "dropout"))
        except RuntimeError:  # the other layer comes first, and takes another width
            continue
        rates = [step.numbers[0] for step in trial.functions() if step.name == "dropout"]
        for activation in UNGATED if len(trial.functions()) - len(rates) == 1 else ():
            out = maps[outer](activate(activation, maps[inner](x)))
            if len(rates) <= 1 and trial.agree(actual, dropped(out) if rates else out):
                return Plan((inner, outer), activation, float(sum(rates)))
        objection = Unsuitable("it has dropout before its last layer") if rates else objection
    raise objection


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    return recognise(module, _recognise, guard, **assumed)


def describe(module: nn.Module, guard: Guard) -> Description | None:
    """None also if a layer has adapters, or must be called. The op takes neither."""
    try:
        plan = plan_of(module, guard)
    except Unsuitable:
        return None
    layers = []
    for child in (guard.read(module, name) for name in plan.layers):
        if transposed_linears.is_ours(child, guard):
            layers.append(child)
        elif (layer := linears.describe(child, guard)).base is None or layer.adapter is not None:
            return None
        else:
            layers.append(layer)
    return Description(plan, tuple(layers))


def why_not_one_op(module: nn.Module) -> str | None:
    is_fused = describe(module, Guard()) is not None
    return None if is_fused else "a part of it has hooks or adapters, or is not ours"


def _block_of(layer: Any) -> linear.AnyLinear:
    if isinstance(layer, Projection):
        return linears.block_of(layer)
    return linear.Linear(layer.weight.T, layer.bias) if linear.is_plain(layer.weight) else layer


class FusedUngatedMlp(nn.Module):
    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        is_usual = len(args) == 1 and not keywords and isinstance(args[0], Tensor)
        mlp = bound(self, describe) if is_usual and linear.gemm_dtype(args[0]) else None
        if mlp is not None:
            (_, activation, dropout), (inner, outer) = mlp.plan, [_block_of(x) for x in mlp.layers]
            if isinstance(inner, linear.Linear) and isinstance(outer, linear.Linear):
                out = feed_forward(Mlp((inner,), outer, activation), args[0])
                return F.dropout(out, dropout) if dropout else out
        return super().forward(*args, **keywords)
