"""RMS norms that also take a gate, as token mixers have them."""

import inspect
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.linear import is_plain
from ..blocks.mixer import GatedNorm, gated_norm
from ..nn.adopted_norms import ROOTS, ROW_SIZES, check_width
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable
from ..reference.norm import gated_forward
from ..specs.norm.gated import ACTIVATIONS, MAX_GROUP_WIDTH


class Plan(NamedTuple):
    """The fields of a `GatedNorm` after its weight."""

    eps: float
    activation: str
    gate_first: bool
    groups: int


def takes_gate(module: nn.Module) -> bool:
    return "gate" in inspect.signature(type(module).forward).parameters


def _recognise(trial: Trial) -> Plan:
    trial.check_arguments(["gate"])
    real_weight = trial.peek(trial.module, "weight")
    if not isinstance(real_weight, Tensor) or real_weight.dim() != 1:
        raise Unsuitable("it does not consist of one weight vector and an epsilon")
    (width,) = real_weight.shape
    check_width(width)
    trial.choose_length([width])
    weight = trial.sample(trial.randn(width))
    trial.replace_tensor(trial.module, "weight", by=weight)
    x, gate = trial.rows(width, sizes=ROW_SIZES), trial.rows(width, sizes=(1.0, 8.0, 0.05))
    actual = trial.run_on_rows(x, gate, functions=(*ROOTS, *ACTIVATIONS))
    names = [operation.name for operation in trial.functions()]
    activations = [name for name in names if name in ACTIVATIONS]
    counts = [n for n in range(1, 65) if width % n == 0 and width <= n * MAX_GROUP_WIDTH]
    if len(names) == 2 and len(activations) == 1:
        for groups, gate_first, eps in product(counts, (False, True), trial.numbers("add")):
            rows, gates, weights = (t.unflatten(-1, (groups, -1)) for t in (x, gate, weight))
            expected = gated_forward(rows, gates, weights, eps, activations[0], gate_first)
            if trial.agree(actual, expected.flatten(-2)):
                return Plan(eps, activations[0], gate_first, groups)
    raise Unsuitable("it computes something other than an RMS norm with a gate")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    return recognise(module, _recognise, guard, **assumed)


class FusedGatedNorm(nn.Module):
    keeps_signature = True

    def forward(self: Any, *args: Any, **keywords: Any) -> Tensor:
        tensors = *args, *keywords.values()
        is_usual = len(tensors) == 2 and list(keywords) in ([], ["gate"])
        is_usual = is_usual and all(isinstance(x, Tensor) for x in tensors)
        plan = bound(self, plan_of) if is_usual else None
        if plan is not None:
            (x, gate), weight = tensors, self.weight
            fits = x.shape == gate.shape and x.shape[-1:] == weight.shape
            if fits and is_plain(x) and is_plain(gate) and is_plain(weight):
                return gated_norm(GatedNorm(weight, *plan), x, gate)
        return super().forward(*args, **keywords)
