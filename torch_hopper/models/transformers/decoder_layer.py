"""transformers' decoder layers: two residual branches, with norms before them, after, or both."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...recognition.attributes import runs_as_recognised
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.recognise import recognise
from ...recognition.trial import Trial
from ...recognition.verdicts import Unsuitable
from .. import linears, mlp, norms
from ..norms import Norm
from . import attention
from .attention_plan import ARGUMENTS, sample_keywords, untried_keywords

_WIDTH = 16


class Branch(NamedTuple):
    before: Norm | None
    module: Any
    fused: Any
    """The description of `module`, an `Attention` or an `Mlp`. None if it must be called."""
    after: Norm | None


class Plan(NamedTuple):
    norms: tuple[str | None, ...]
    """Their names: before attention and after it, before the MLP and after it."""
    is_parallel: bool
    """Whether the MLP reads what attention reads."""
    multiplier: float
    """Of each branch's output."""
    untried: tuple[str, ...] = ()
    """Keywords that the layer's own forward might act on."""


class DecoderLayer(NamedTuple):
    plan: Plan
    attention: Branch
    mlp: Branch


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
        found = [Norm(maps[name], None) if name else None for name in plan.norms]
        first = Branch(
            found[0], lambda hidden_states: [maps["self_attn"](hidden_states)], None, found[1]
        )
        layer = DecoderLayer(plan, first, Branch(found[2], maps["mlp"], None, found[3]))
        if trial.agree(actual, run(layer, x, {})):
            return plan
    raise Unsuitable("it does more than add the branches of its attention and its MLP")


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    """The adopted class checkpoints around our forward, as the original does around its own."""
    return recognise(module, _recognise, guard, gradient_checkpointing=False, **assumed)


def describe(module: nn.Module, guard: Guard) -> DecoderLayer | None:
    try:
        plan = plan_of(module, guard)
    except Unsuitable:
        return None

    def branch(name: str, mixin: type, describe_block: Callable, *around: str | None) -> Branch:
        child = guard.read(module, name)
        is_ours = runs_as_recognised(child, guard) and isinstance(child, mixin)
        before, after = (
            norms.describe(guard.read(module, x), guard) if x else None for x in around
        )
        return Branch(before, child, describe_block(child, guard) if is_ours else None, after)

    return DecoderLayer(
        plan,
        branch("self_attn", attention.FusedAttention, attention.describe, *plan.norms[:2]),
        branch("mlp", mlp.FusedMlp, mlp.describe, *plan.norms[2:]),
    )


def _start(branch: Branch, x: Tensor, is_fused: bool) -> tuple[Tensor, Tensor]:
    """A fused branch would only narrow its input, so the norm does that."""
    if branch.before is None:
        return x, x
    return norms.fork(branch.before, x, linears.gemm_dtype(x) if is_fused else None)


def _finish(plan: Plan, branch: Branch, compute: Callable[[Any], Tensor], stream: Tensor) -> Tensor:
    """`compute` adds the branch's output to its argument, if that is not None."""
    if branch.after is None and plan.multiplier == 1:
        return compute(stream)
    update = compute(None) if branch.after is None else branch.after.module(compute(None))
    return stream.add(update, alpha=plan.multiplier)


def run(layer: DecoderLayer, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    plan, first, second = layer
    fuses_attention = first.fused is not None and attention.takes(first.fused, x, keywords)
    fuses_mlp = second.fused is not None and linears.gemm_dtype(x) is not None

    def attend(residual: Tensor | None) -> Tensor:
        if fuses_attention:
            return attention.run(first.module, first.fused, source, residual, **keywords)
        return linears.added(residual, first.module(hidden_states=source, **keywords)[0])

    def feed_forward(residual: Tensor | None) -> Tensor:
        if fuses_mlp:
            return mlp.run(second.fused, source, residual)
        update = second.module(source)
        return linears.added(residual, update[0] if isinstance(update, tuple) else update)

    source, x = _start(first, x, fuses_attention and (fuses_mlp or not plan.is_parallel))
    x = _finish(plan, first, attend, x)
    if not plan.is_parallel:
        source, x = _start(second, x, fuses_mlp)
    return _finish(plan, second, feed_forward, x)


class FusedDecoderLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        layer = bound(self, describe) if not args and linears.is_plain(hidden_states) else None
        if layer is None or any(name in keywords for name in layer.plan.untried):
            return super().forward(hidden_states, *args, **keywords)
        return run(layer, hidden_states, {"attention_mask": None, **keywords})
