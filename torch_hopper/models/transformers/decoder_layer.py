"""transformers' decoder layers: residual branches, with norms before them, after, or both."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...blocks.layer import Branch, Layer, add_branch, run_layer, run_mixer_layer
from ...blocks.layer_calls import LayerCalls, mixer_layer_call
from ...blocks.length_buckets import Lengthening
from ...blocks.linear import gemm_dtype, is_plain
from ...blocks.one_call import OneCall
from ...functional.described_attention import AttentionCall
from ...integrations.transformers.hopper_mask import HopperMask
from ...recognition.attributes import runs_as_recognised
from ...recognition.binding import bound_with
from ...recognition.guards import Guard
from ...recognition.verdicts import Unsuitable
from .. import mlp, norms
from ..parameters import Fetch, place_of
from . import attention
from .layer_plan import Handing, Plan, plan_of
from .mixers import mixer


class Child(NamedTuple):
    """The attention, the mixer or the MLP, with its norms."""

    before: norms.Description | None
    module: Any
    fused: Any
    """The description of `module`. None if it must be called."""
    after: norms.Description | None


class Description(NamedTuple):
    plan: Plan
    attention: Child
    """Or the mixer."""
    mlp: Child | None
    further_mlps: tuple[Any, ...]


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

    if plan.handing is None:
        first = branch(plan.mixer, attention.FusedAttention, attention.describe, *plan.norms[:2])
    else:
        first = branch(plan.mixer, mixer.FusedMixer, mixer.describe_parts, *plan.norms[:2])
    second = (
        branch(plan.mlps[0], mlp.FusedMlp, mlp.describe, *plan.norms[2:]) if plan.mlps else None
    )
    return Description(plan, first, second, tuple(guard.read(module, x) for x in plan.mlps[1:]))


def _branch(plan: Plan, child: Child, block: Any, fetch: Fetch = getattr) -> Branch:
    before, after = [
        x if x is None else norms.block_of(x, fetch) for x in (child.before, child.after)
    ]
    return Branch(before, block, after, plan.multiplier)


def _mlp_branch(layer: Description, is_fused: bool, fetch: Fetch = getattr) -> Any:
    plan, _, child, further = layer
    if child is None:
        return None

    def call(x: Tensor) -> Tensor:
        update = child.module(x)
        update = update[0] if isinstance(update, tuple) else update
        for module in further:
            update = update + module(x)
        return update

    is_fused = is_fused and child.fused is not None and not further
    return _branch(plan, child, mlp.block_of(child.fused, fetch) if is_fused else call, fetch)


def _fused_layer(layer: Description, fetch: Fetch = getattr) -> Layer:
    plan, first, _, _ = layer
    if plan.handing is None:
        block: Any = attention.block_of(first.fused, fetch)
    else:
        block = mixer.block_of(first.module, first.fused, fetch)
    return Layer(
        _branch(plan, first, block, fetch), _mlp_branch(layer, True, fetch), plan.is_parallel
    )


def _calls_of(layer: Description | None) -> Any:
    if layer is None or layer.attention.fused is None:
        return None
    calls_of = LayerCalls.of if layer.plan.handing is None else mixer_layer_call
    return calls_of(_fused_layer(layer, place_of))


def _around_call(layer: Description, x: Tensor, call: Callable[[Tensor], Tensor]) -> Tensor:
    """For a first child that must be called."""
    first = _branch(layer.plan, layer.attention, call)
    second = _mlp_branch(layer, gemm_dtype(x) is not None)
    return run_layer(Layer(first, second, layer.plan.is_parallel), x)


def _finished(layer: Description, results: tuple[Tensor, ...]) -> Tensor:
    return results[0] if len(results) == 1 else add_branch(_mlp_branch(layer, True), *results)


def _lengthening(mask: Any, call: AttentionCall) -> Lengthening | None:
    if not isinstance(mask, HopperMask) or (call.bias is None and call.cu_seqlens is None):
        return None
    if mask.lengthening is None:
        mask.lengthening = Lengthening()
    return mask.lengthening


def _run_attention(
    layer: Description, calls: LayerCalls | None, x: Tensor, keywords: dict
) -> Tensor:
    first = layer.attention
    if first.fused is None or not attention.takes(first.fused, x, keywords):
        return _around_call(layer, x, lambda y: first.module(hidden_states=y, **keywords)[0])
    mixing, results = attention.Mixing(first.module, first.fused.plan, **keywords), None
    if calls is not None:
        call, tables = mixing.as_call(x), mixing.tables
        if call is None:
            results = calls.around(x, tables, mixing.mix)
        else:
            results = calls.whole(x, tables, call, _lengthening(mixing.mask, call))
    if results is None:
        return run_layer(_fused_layer(layer), x, mixing.tables, mixing.mix)
    return _finished(layer, results)


def _run_mixer(
    layer: Description, handing: Handing, call: OneCall | None, x: Tensor, given: dict
) -> Tensor:
    (_, module, parts, _), keywords = layer.attention, handing.keywords(given)
    arguments = None if parts is None else mixer.block_arguments(parts, x, keywords)
    if arguments is not None:
        if call is not None and (weights := call.weights()) is not None:
            return _finished(layer, call.run(weights, x, *arguments))
        if (fused := _fused_layer(layer)).attention.block is not None:
            return run_mixer_layer(fused, x, *arguments)[0]
    if handing.is_positional:
        return _around_call(layer, x, lambda y: module(y, **keywords))
    return _around_call(layer, x, lambda y: module(hidden_states=y, **keywords))


class FusedDecoderLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        is_usual = not args and is_plain(hidden_states)
        layer, calls = bound_with(self, describe, _calls_of) if is_usual else (None, None)
        if layer is None or not _takes(self, layer.plan, hidden_states, keywords):
            return super().forward(hidden_states, *args, **keywords)
        if (handing := layer.plan.handing) is not None:
            return _run_mixer(layer, handing, calls, hidden_states, keywords)
        return _run_attention(layer, calls, hidden_states, {"attention_mask": None, **keywords})


def _takes(module: nn.Module, plan: Plan, x: Tensor, keywords: dict[str, Any]) -> bool:
    for name in plan.dtypes_of:
        if getattr(module, name).weight.dtype != x.dtype:
            return False
    return not any(name in keywords for name in plan.untried)
