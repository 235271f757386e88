"""Turns the `Sharding` that an op states into DTensor's strategies.

`register_sharding` judges each mesh dimension by itself, and leaves most options out of its cache
key. So the strategies are entered one level below it.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ..._torch_internals import dtensor, schema_of
from ...runtime.declarations import Op
from ...runtime.sharding import Sharding
from .fp8 import fp8_linear
from .loss import linear_cross_entropy, linear_log_probs

_internals = dtensor()
_OVERRIDES = torch.library.Library("hopper", "IMPL")


@cache
def register() -> None:
    """Enters the sharding rules of the ops and of their backward ops."""
    for declared in Op.with_method("sharding"):
        arguments = schema_of(declared.op).arguments
        options = [argument.name for argument in arguments if argument.kwarg_only]
        has_lists = isinstance(arguments[0].type, torch.ListType)
        strategy = partial(_list_strategy if has_lists else _strategy, declared)
        cache_key = _internals.RuntimeSchemaInfo(0, options, needs_pytree=has_lists)
        _internals.register_strategy(declared.op, strategy, cache_key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of any override, also of our own op
        for function in (fp8_linear, linear_cross_entropy, linear_log_probs):
            key = "CompositeImplicitAutograd"
            _OVERRIDES.impl(function.__name__, function, key, allow_override=True)


class _Input(NamedTuple):
    name: str
    strategy: Any
    letters: str


def _strategy(declared: type[Op], call: Any) -> Any:
    options = _options(declared, call.args_schema, call.kwargs_schema)
    for option in options:
        if len(option.output_specs) == 1:
            option.output_specs = option.output_specs[0]
    return _internals.OpStrategy(options)


def _list_strategy(declared: type[Op], call: Any) -> Any:
    """The lists' items at one index are unrelated to the others, and take their cheapest split."""
    chosen: list[Any] = []
    for items in zip(*(tensors.children for tensors in call.args_schema), strict=True):
        options = _options(declared, items, call.kwargs_schema)
        chosen.append(min(options, key=lambda option: sum(map(sum, option.redistribute_cost))))
    outputs, lists = (
        tuple(option.output_specs[0] for option in chosen),
        range(len(call.args_schema)),
    )
    wanted = [option.input_specs[index] for index in lists for option in chosen]
    costs = [option.redistribute_cost[index] for index in lists for option in chosen]
    return _internals.OpStrategy([_internals.OpSpec(outputs, wanted, costs)])


def _as_spec(strategy: Any) -> Any:
    return strategy.strategies[0].output_spec


def _described(value: Any) -> Any:
    if not isinstance(value, _internals.OpStrategy):
        return value
    dtype = _as_spec(value).tensor_meta.dtype
    return SimpleNamespace(shape=value.shape, ndim=value.ndim, dtype=dtype)


def _options(declared: type[Op], args: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    arguments = {
        argument.name: argument.default_value for argument in schema_of(declared.op).arguments
    }
    arguments |= dict(zip(arguments, args, strict=False)) | options
    given = {name: _described(value) for name, value in arguments.items()}
    rule = declared.sharding(SimpleNamespace(**given))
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


def _lines_up(rule: Sharding, inputs: list[_Input], split: Sequence[str | None]) -> bool:
    mesh = inputs[0].strategy.mesh
    for letter in rule.even:
        parts = math.prod(mesh.size(dim) for dim, chosen in enumerate(split) if chosen == letter)
        having = (tensor for tensor in inputs if letter in tensor.letters)
        if any(tensor.strategy.shape[tensor.letters.index(letter)] % parts for tensor in having):
            return False
    return True


def _option(rule: Sharding, inputs: list[_Input], split: Sequence[str | None]) -> Any:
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
