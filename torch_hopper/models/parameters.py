"""How a description gets at its modules' parameters: now, or at each later call."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch_internals import PARAMETERS
from ..blocks.linear import is_plain
from ..blocks.one_call import Place
from ..recognition.guards import Guard

Fetch = Callable[[nn.Module, str], Any]
"""`getattr`, or `place_of`."""


def place_of(module: nn.Module, name: str) -> Place | None:
    return None if getattr(module, name) is None else Place(vars(module)[PARAMETERS], name)


def attribute_of(fetched: Any, path: str) -> Any:
    """Where a `Place`'s `path` leads, from what a `Fetch` gave."""
    if isinstance(fetched, Place):
        return fetched._replace(path=path)
    for name in path.split(".") if path and fetched is not None else ():
        fetched = getattr(fetched, name)
    return fetched


def guard_places(module: nn.Module, guard: Guard, *optional: str) -> None:
    """All that `place_of` relies on. The `optional` parameters may be None."""
    guard.entry(vars(module), PARAMETERS)
    for name in optional:
        guard.read(module, name)


def is_taken(parameter: Any) -> bool:
    """Whether a block can compute with it."""
    return is_plain(parameter) or isinstance(parameter, Place)
