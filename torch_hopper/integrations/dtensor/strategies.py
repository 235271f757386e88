"""Lets the training ops take DTensors.

`register_sharding` judges each mesh dimension by itself, and leaves most options out of its cache
key. So the rules are entered one level below it, and PyTorch's private names stay in this file.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ..._torch_internals import dtensor, schema_of
from .fp8 import fp8_linear
from .loss import linear_cross_entropy, linear_log_probs
from .rules import LISTED_PRODUCT, RULES, Arguments, Rule

_internals = dtensor()
_OVERRIDES = torch.library.Library("hopper", "IMPL")


@cache
def register() -> None:
    """Enters the sharding rules of the ops and of their backward ops."""
    strategies: dict[str, Callable] = {name: partial(_strategy, RULES[name]) for name in RULES}
    for name, strategy in {**strategies, "gemm_list": _list_strategy}.items():
        op = getattr(torch.ops.hopper, name).default
        options = [argument.name for argument in schema_of(op).arguments if argument.kwarg_only]
        cache_key = _internals.RuntimeSchemaInfo(0, options, needs_pytree=name == "gemm_list")
        _internals.register_strategy(op, strategy, cache_key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of any override, also of our own op
        for own in (fp8_linear, linear_cross_entropy, linear_log_probs):
            _OVERRIDES.impl(own.__name__, own, "CompositeImplicitAutograd", allow_override=True)


class _Input(NamedTuple):
    name: str
    strategy: Any
    letters: str


def _strategy(describe: Callable[[Arguments], Rule], call: Any) -> Any:
    schema = schema_of(call.op).arguments
    given = dict(zip((argument.name for argument in schema), call.args_schema, strict=False))
    arguments = {argument.name: argument.default_value for argument in schema}
    arguments.update({name: _as_spec(value) for name, value in given.items()}, **call.kwargs_schema)
    rule = describe(arguments)
    options = _options(rule, given)
    if len(rule.outputs) == 1:
        for option in options:
            option.output_specs = option.output_specs[0]
    return _internals.OpStrategy(options)


def _list_strategy(call: Any) -> Any:
    """The pairs of `gemm_list` are unrelated, so each takes its own cheapest split."""
    chosen: list[Any] = []
    for a, b in zip(*(operands.children for operands in call.args_schema), strict=True):
        options: list[Any] = _options(LISTED_PRODUCT, {"a": a, "b": b})
        chosen.append(min(options, key=lambda option: sum(map(sum, option.redistribute_cost))))
    outputs = tuple(option.output_specs[0] for option in chosen)
    wanted = [option.input_specs[side] for side in (0, 1) for option in chosen]
    costs = [option.redistribute_cost[side] for side in (0, 1) for option in chosen]
    return _internals.OpStrategy([_internals.OpSpec(outputs, wanted, costs)])


def _as_spec(value: Any) -> Any:
    return value.strategies[0].output_spec if isinstance(value, _internals.OpStrategy) else value


def _options(rule: Rule, arguments: Arguments) -> list[Any]:
    inputs = [
        _Input(name, value, rule.inputs.get(name, ""))
        for name, value in arguments.items()
        if isinstance(value, _internals.OpStrategy)
    ]
    # Splitting a letter that no input is split along would only spread the results.
    choices = [[None, *_split_letters(inputs, dim)] for dim in range(inputs[0].strategy.mesh.ndim)]
    splits = (split for split in itertools.product(*choices) if _lines_up(rule, inputs, split))
    return [_option(rule, inputs, split) for split in splits]


def _split_letters(inputs: list[_Input], mesh_dim: int) -> list[str]:
    found = set()
    for tensor in inputs:
        dim = getattr(_as_spec(tensor.strategy).placements[mesh_dim], "dim", None)
        if dim is not None and tensor.letters:
            found.add(tensor.letters[dim])
    return sorted(found - {"."})


def _lines_up(rule: Rule, inputs: list[_Input], split: Sequence[str | None]) -> bool:
    mesh = inputs[0].strategy.mesh
    for letter in rule.even:
        parts = math.prod(mesh.size(dim) for dim, chosen in enumerate(split) if chosen == letter)
        having = (tensor for tensor in inputs if letter in tensor.letters)
        if any(tensor.strategy.shape[tensor.letters.index(letter)] % parts for tensor in having):
            return False
    return True


def _option(rule: Rule, inputs: list[_Input], split: Sequence[str | None]) -> Any:
    mesh = inputs[0].strategy.mesh

    def placements(letters: str, summed_like: str | None) -> tuple[Placement, ...]:
        def place(letter: str | None) -> Placement:
            if letter is None:
                return Replicate()
            if letter in letters:
                return Shard(letters.index(letter))
            return Replicate() if summed_like is None or letter in summed_like else Partial()

        return tuple(map(place, split))

    outputs = tuple(
        None if letters is None else _internals.DTensorSpec(mesh, placements(letters, letters))
        for letters in rule.outputs
    )
    wanted = [
        _internals.DTensorSpec(
            mesh,
            placements(tensor.letters, rule.outputs[0] if tensor.name in rule.addends else None),
            _as_spec(tensor.strategy).tensor_meta,
        )
        for tensor in inputs
    ]
    costs = list(map(_internals.redistribute_costs, (tensor.strategy for tensor in inputs), wanted))
    return _internals.OpSpec(outputs, wanted, costs)
