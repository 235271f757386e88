"""transformers' decoder layers: two residual branches, with norms before them, after, or both."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...blocks.layer import Branch, Layer, add_branch, run_layer
from ...blocks.layer_calls import LayerCalls
from ...blocks.linear import gemm_dtype, is_plain
from ...recognition.attributes import runs_as_recognised
from ...recognition.binding import bound_with
from ...recognition.guards import Guard
from ...recognition.recognise import recognise
from ...recognition.trial import Trial
from ...recognition.verdicts import Unsuitable
from .. import mlp, norms
from ..parameters import Fetch, place_of
from . import attention
from .attention_plan import ARGUMENTS, sample_keywords, untried_keywords

_WIDTH = 16


class Child(NamedTuple):
    """The attention or the MLP, with its norms."""

    before: norms.Description | None
    module: Any
    fused: Any
    """The description of `module`. None if it must be called."""
    after: norms.Description | None


class Plan(NamedTuple):
    norms: tuple[str | None, ...]
    """Their names: before attention and after it, before the MLP and after it."""
    is_parallel: bool
    """Whether the MLP reads what attention reads."""
    multiplier: float
    """Of each branch's output."""
    untried: tuple[str, ...] = ()
    """Keywords that the layer's own forward might act on."""


class Description(NamedTuple):
    plan: Plan
    attention: Child
    mlp: Child


def _plans(calls: list[str], multipliers: list[float]) -> Iterator[Plan]:
    """All the wirings that call the children in this order."""
    first, second = calls.index("self_attn"), calls.index("mlp")
    before, between, after = calls[:first], calls[first + 1 : second], calls[second + 1 :]
    for cut, multiplier in product(range(len(between) + 1), (1.0, *multipliers)):
        places = before, between[:cut], between[cut:], after
        if first < second and all(len(names) <= 1 for names in places):
            names = tuple(names[0] if names else None for names in places)
            for is_parallel in (False, True)[: 1 + (names[2] is None)]:
                yield Plan(names, is_parallel, multiplier)


def _recognise(trial: Trial) -> Plan:
    given = sample_keywords(trial.check_arguments(ARGUMENTS))
    plans: set[Plan] = set()
    for keywords in (given, dict.fromkeys(given)):
        try:
            plans.add(_wiring(trial, keywords, ["self_attn"]))
        except Unsuitable as reason:
            try:  # some layers unpack their MLP's result
                plans.add(_wiring(trial, keywords, ["self_attn", "mlp"]))
            except Exception:
                raise reason from None
    if len(plans) > 1:
        raise Unsuitable("it computes something else without a mask or a cache")
    return plans.pop()._replace(untried=untried_keywords(trial))


def _wiring(trial: Trial, keywords: dict[str, Any], with_tuples: list[str]) -> Plan:
    def call(name: str, hidden_states: Tensor, **given: Any) -> Any:
        usual = keywords if name == "self_attn" else {}
        if given.keys() != usual.keys() or any(given[key] is not usual[key] for key in given):
            raise Unsuitable(f"it does not hand {name} the usual arguments")
        update = maps[name](hidden_states)
        return (update, None) if name in with_tuples else update

    maps, x = {}, trial.rows(_WIDTH)
    for name, child in trial.children().items():
        if not isinstance(child, nn.Dropout | nn.Identity):  # these are tried as they are
            maps[name] = trial.norm_map(_WIDTH)
            trial.replace(child, partial(call, name))
    actual = trial.run(lambda x: trial.call_forward(x, **keywords), x)
    for plan in _plans([name for (name,) in trial.calls], trial.numbers("mul", "add")):
        found = [maps[name] if name else None for name in plan.norms]
        first = Branch(found[0], maps["self_attn"], found[1], plan.multiplier)
        second = Branch(found[2], maps["mlp"], found[3], plan.multiplier)
        if trial.agree(actual, run_layer(Layer(first, second, plan.is_parallel), x)):
            return plan
    raise Unsuitable("it does more than add the branches of its attention and its MLP")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    """The adopted class checkpoints around our forward, as the original does around its own."""
    return recognise(module, _recognise, guard, gradient_checkpointing=False, **assumed)


def describe(module: nn.Module, guard: Guard) -> Description | None:
    try:
        plan = plan_of(module, guard)
    except Unsuitable:
        return None

    def branch(name: str, mixin: type, describe_block: Callable, *around: str | None) -> Child:
        child = guard.read(module, name)
        is_ours = runs_as_recognised(child, guard) and isinstance(child, mixin)
        before, after = (
            norms.describe(guard.read(module, x), guard) if x else None for x in around
        )
        return Child(before, child, describe_block(child, guard) if is_ours else None, after)

    return Description(
        plan,
        branch("self_attn", attention.FusedAttention, attention.describe, *plan.norms[:2]),
        branch("mlp", mlp.FusedMlp, mlp.describe, *plan.norms[2:]),
    )


def _branch(plan: Plan, child: Child, block: Any, fetch: Fetch = getattr) -> Branch:
    before, after = [
        x if x is None else norms.block_of(x, fetch) for x in (child.before, child.after)
    ]
    return Branch(before, block, after, plan.multiplier)


def _mlp_branch(layer: Description, is_fused: bool, fetch: Fetch = getattr) -> Branch:
    def call(x: Tensor) -> Tensor:
        update = layer.mlp.module(x)
        return update[0] if isinstance(update, tuple) else update

    is_fused = is_fused and layer.mlp.fused is not None
    return _branch(
        layer.plan, layer.mlp, mlp.block_of(layer.mlp.fused, fetch) if is_fused else call, fetch
    )


def _fused_layer(layer: Description, fetch: Fetch = getattr) -> Layer:
    first = _branch(
        layer.plan, layer.attention, attention.block_of(layer.attention.fused, fetch), fetch
    )
    return Layer(first, _mlp_branch(layer, True, fetch), layer.plan.is_parallel)


def _calls_of(layer: Description | None) -> LayerCalls | None:
    is_fused = layer is not None and layer.attention.fused is not None
    return LayerCalls.of(_fused_layer(layer, place_of)) if layer and is_fused else None


def run(layer: Description, calls: LayerCalls | None, x: Tensor, keywords: dict) -> Tensor:
    plan, first, _ = layer
    if first.fused is None or not attention.takes(first.fused, x, keywords):
        called = _branch(plan, first, lambda y: first.module(hidden_states=y, **keywords)[0])
        second = _mlp_branch(layer, gemm_dtype(x) is not None)
        return run_layer(Layer(called, second, plan.is_parallel), x)
    mixing, results = attention.Mixing(first.module, first.fused.plan, **keywords), None
    if calls is not None:
        call, tables = mixing.as_call(x), mixing.tables
        results = calls.whole(x, tables, call) if call else calls.around(x, tables, mixing.mix)
    if results is None:
        return run_layer(_fused_layer(layer), x, mixing.tables, mixing.mix)
    return results[0] if len(results) == 1 else add_branch(_mlp_branch(layer, True), *results)


class FusedDecoderLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        is_usual = not args and is_plain(hidden_states)
        layer, calls = bound_with(self, describe, _calls_of) if is_usual else (None, None)
        if layer is None or any(name in keywords for name in layer.plan.untried):
            return super().forward(hidden_states, *args, **keywords)
        return run(layer, calls, hidden_states, {"attention_mask": None, **keywords})
