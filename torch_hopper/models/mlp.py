"""Gated MLPs."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.adoption import Unsuitable
from ..ops.gemm.fp8_mlp import fp8_mlp
from ..reference.gemm import activate
from ..specs.gemm.parts import GATED
from . import linears, probing
from .linears import EMPTY_SLOT

_ops = torch.ops.hopper


class Plan(NamedTuple):
    """Children are given by name."""

    inner: tuple[str, ...]
    """The gate and the other half, or one layer for both."""
    outer: str
    activation: str
    others: tuple[str, ...]
    """Without parameters. The activation does their work."""


def plan(module: nn.Module) -> Plan:
    probing.check_block(module, ())
    children: dict[str, Any] = dict(module.named_children())
    layers = {name: child for name, child in children.items() if probing.is_linear(child)}
    others = {name: child for name, child in children.items() if name not in layers}
    if len(layers) not in (2, 3) or any(child.state_dict() for child in others.values()):
        raise Unsuitable("it does not consist of two or three linear layers and an activation")
    if any(isinstance(child, nn.Dropout) and child.p for child in others.values()):
        raise Unsuitable("it has dropout")
    with probing.trying():
        maps = {n: probing.linear_map(x.in_features, x.out_features) for n, x in layers.items()}
        twin = probing.stand_in(module, **maps, **{n: x.forward for n, x in others.items()})
        for *inner, outer in itertools.permutations(layers):
            widths = {layers[name].in_features for name in inner}
            halves = {layers[name].out_features * len(inner) for name in inner}
            if len(widths) > 1 or halves != {2 * layers[outer].in_features}:
                continue
            x = probing.sample_rows(*widths)
            preact, actual = (
                torch.cat([maps[name](x) for name in inner], -1),
                type(twin).forward(twin, x),
            )
            for activation in GATED:
                if probing.agree(actual, maps[outer](activate(activation, preact))):
                    return Plan(tuple(inner), outer, activation, tuple(others))
    raise Unsuitable("it computes something other than SwiGLU, or GeGLU with tanh")


class FusedMlp(nn.Module):
    hopper_plan: Any = None

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        if len(args) == 1 and not keywords and self.can_fuse(args[0]):
            return self.fused(args[0], None)
        return super().forward(*args, **keywords)

    def can_fuse(self, x: Tensor) -> bool:
        if self.hopper_plan is None or linears.gemm_dtype(x) is None:
            return False
        return all(linears.is_bare(getattr(self, name)) for name in self.hopper_plan.others)

    def fused(self, x: Tensor, residual: Tensor | None) -> Tensor:
        plan, x = self.hopper_plan, linears.narrowed(x)
        modules = [getattr(self, name) for name in (*plan.inner, plan.outer)]
        group = linears.find_together(modules)
        if group is None:
            halves = [linears.apply(module, x) for module in modules[:-1]]
            gate, up = halves if len(halves) == 2 else halves[0].chunk(2, -1)
            return linears.apply(modules[-1], activate(GATED[plan.activation], gate) * up, residual)
        inner, outer = group[:-1], group[-1]
        if recipe := linears.fp8_recipe(x, inner, [outer]):
            (gate, *others), bias = linears.joined_parameters(inner)
            tensors = gate, outer.slot[0], bias, outer.slot[1]
            return linears.added(residual, fp8_mlp(x, *tensors, plan.activation, recipe, *others))
        if not linears.can_add(residual, x):
            return linears.added(residual, self.fused(x, None))
        slots = *inner[0].slot, *(inner[1].slot if len(inner) == 2 else EMPTY_SLOT), *outer.slot
        saves = torch.is_grad_enabled()
        return _ops._gated_mlp.default(x, residual, plan.activation, saves, *slots)[0]
