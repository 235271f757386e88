"""Runs a block as one autograd node, with one launch plan each way.

The block is given once, with a `Place` for each weight. A call then only fetches the weights, and
equal blocks share their plans.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..autograd.one_node import run_as_one_node
from ..runtime.function_plans import are_plain

_TENSOR = object()
_CONSTANTS = frozenset((type(None), bool, int, float))
"""To ask whether one of these is a tensor takes longer."""


class Place(NamedTuple):
    """Where a weight is found. It may be another tensor at every call."""

    table: dict[str, Any]
    name: str
    path: str = ""
    """The attributes that lead on from there, such as "quant_state.absmax"."""


def _structure(values: tuple, kind: type, found: list) -> tuple:
    """What is left of nested tuples, once each instance of `kind` has gone to `found`."""
    items: list[Any] = [type(values)]
    for value in values:
        if type(value) in _CONSTANTS:
            items.append(value)
        elif isinstance(value, kind):
            found.append(value)
            items.append(_TENSOR)
        else:
            items.append(_structure(value, kind, found) if isinstance(value, tuple) else value)
    return tuple(items)


def _filled(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is _TENSOR:
        return next(tensors)
    if not isinstance(structure, tuple):
        return structure
    kind, *items = structure
    values = [_filled(item, tensors) for item in items]
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def has_functions(block: Any) -> bool:
    """What they do is no part of a plan."""
    return any(map(has_functions, block)) if isinstance(block, tuple) else callable(block)


@lru_cache(maxsize=256)
def _on_tensors(function: Callable, block: Any) -> Callable[..., tuple]:
    def run(arguments: Any, *tensors: Tensor) -> tuple:
        each = iter(tensors)
        values = _filled(arguments, each)
        return function(_filled(block, each), *values)

    return run


class OneCall:
    """Of `function(block, *arguments)`, which gives a tuple of tensors."""

    def __init__(self, function: Callable[..., tuple], block: Any) -> None:
        places: list[Place] = []
        self._function = _on_tensors(function, _structure(block, Place, places))
        self._tables, self._names = [x.table for x in places], [x.name for x in places]
        self._paths = [(at, attrgetter(x.path)) for at, x in enumerate(places) if x.path]

    def weights(self) -> list[Any] | None:
        """None unless all are plain tensors now."""
        weights = list(map(dict.get, self._tables, self._names))
        for at, follow in self._paths:
            weights[at] = follow(weights[at])
        return weights if are_plain(weights) else None

    def run(self, weights: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
        """The first argument is a tensor, and the others are constants, tensors or tuples."""
        tensors: list[Tensor] = []
        structure = _structure(arguments, Tensor, tensors)
        return run_as_one_node(self._function, structure, tensors + weights)
