"""transformers' decoder layers: two residual branches, with norms before them, after, or both."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...nn.adoption import Unsuitable
from .. import linears, norms, probing
from ..mlp import FusedMlp
from .attention import ARGUMENTS, FusedAttention


class Branch(NamedTuple):
    """The names of its norms."""

    before: str | None
    after: str | None


class Plan(NamedTuple):
    attention: Branch
    mlp: Branch
    is_parallel: bool
    """Whether the MLP reads what attention reads."""
    multiplier: float
    dropouts: tuple[str, ...]
    """The layer's own forward runs while any of them drops something."""


def _plans(calls: list[str], multiplier: float, dropouts: tuple[str, ...]) -> Iterator[Plan]:
    """All the wirings that call the children in this order."""
    first, second = calls.index("self_attn"), calls.index("mlp")
    before, between, after = calls[:first], calls[first + 1 : second], calls[second + 1 :]
    for cut in range(len(between) + 1):
        places = before, between[:cut], between[cut:], after
        if first < second and all(len(names) <= 1 for names in places):
            names = [names[0] if names else None for names in places]
            for is_parallel in (False, True)[: 1 + (names[2] is None)]:
                yield Plan(
                    Branch(*names[:2]), Branch(*names[2:]), is_parallel, multiplier, dropouts
                )


def plan(module: Any) -> Plan:
    probing.check_block(module, ARGUMENTS)
    children = dict(module.named_children())
    dropouts = tuple(name for name, child in children.items() if isinstance(child, nn.Dropout))
    named = inspect.signature(type(module).forward).parameters
    # A keyword that the layer does not name stands for those of padding-free batches.
    keywords = {name: object() for name in (*filter(named.get, ARGUMENTS), "cu_seq_lens_q")}
    calls: list[str] = []

    def child(name: str, width: int, gives_tuple: bool) -> Callable[..., Any]:
        function = probing.norm_map([width])

        def call(hidden_states: Tensor, **given: Any) -> Any:
            if given != (keywords if name == "self_attn" else {}):
                raise Unsuitable(f"it does not hand {name} the usual arguments")
            calls.append(name)
            return (function(hidden_states), None) if gives_tuple else function(hidden_states)

        return call

    with probing.trying():
        x = probing.sample_rows(16)
        for tuples in (["self_attn"], ["self_attn", "mlp"]):
            maps = {name: child(name, 16, name in tuples) for name in children}
            twin = probing.stand_in(module, **maps | dict.fromkeys(dropouts, nn.Identity()))
            calls.clear()
            try:
                actual = type(module).forward(twin, x, **keywords)
            except ValueError:  # it unpacks its MLP's result
                continue
            for wiring in _plans(calls[:], getattr(module, "residual_multiplier", 1.0), dropouts):
                if probing.agree(actual, _run(twin, wiring, x, keywords)):
                    return wiring
            break
    raise Unsuitable("it does more than add the branches of its attention and its MLP")


def _start(layer: Any, branch: Branch, x: Tensor, is_fused: bool) -> tuple[Tensor, Tensor]:
    """A fused branch would only narrow its input, so the norm does that."""
    if branch.before is None:
        return x, x
    return norms.fork(getattr(layer, branch.before), x, linears.gemm_dtype(x) if is_fused else None)


def _finish(
    layer: Any, plan: Plan, branch: Branch, run: Callable[[Any], Tensor], stream: Tensor
) -> Tensor:
    """`run` adds the branch's output to its argument, if that is not None."""
    if branch.after is None and plan.multiplier == 1:
        return run(stream)
    update = run(None) if branch.after is None else getattr(layer, branch.after)(run(None))
    return stream.add(update, alpha=plan.multiplier)


def _run(layer: Any, plan: Plan, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    fuses_attention = isinstance(attention, FusedAttention) and linears.is_bare(attention)
    fuses_attention = fuses_attention and attention.can_fuse(x, keywords)
    fuses_mlp = isinstance(mlp, FusedMlp) and linears.is_bare(mlp) and mlp.can_fuse(x)

    def attend(residual: Tensor | None) -> Tensor:
        if fuses_attention:
            return attention.fused(source, residual, **keywords)
        return linears.added(residual, attention(hidden_states=source, **keywords)[0])

    def feed_forward(residual: Tensor | None) -> Tensor:
        if fuses_mlp:
            return mlp.fused(source, residual)
        update = mlp(source)
        return linears.added(residual, update[0] if isinstance(update, tuple) else update)

    source, x = _start(
        layer, plan.attention, x, fuses_attention and (fuses_mlp or not plan.is_parallel)
    )
    x = _finish(layer, plan, plan.attention, attend, x)
    if not plan.is_parallel:
        source, x = _start(layer, plan.mlp, x, fuses_mlp)
    return _finish(layer, plan, plan.mlp, feed_forward, x)


class FusedDecoderLayer(nn.Module):
    hopper_plan: Any = None

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        plan = self.hopper_plan
        is_usual = plan is not None and not args and linears.is_plain(hidden_states)
        if is_usual and all(linears.does_nothing(getattr(self, name)) for name in plan.dropouts):
            return _run(self, plan, hidden_states, {"attention_mask": None, **keywords})
        return super().forward(hidden_states, *args, **keywords)
