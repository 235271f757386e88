"""What a call has mentioned, and one quick comparison of all that a survey found by that."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .guards import Check, Guard
from .lines import Line


class Mentions(NamedTuple):
    """Of the lines that have run. It holds nothing of the module that they ran for."""

    lines: dict[tuple[int, int], Line]
    """By their identity and their scope's."""
    codes: dict[int, CodeType]
    attributes: set[str]
    globals: dict[tuple[int, str], dict[str, Any]]
    """The scope of each, by its identity and the name."""
    roots: dict[int, Any]
    """What they can reach in other ways: imports, and what their arguments lead to."""
    described: dict[tuple[type, Callable], None]
    """Our modules of these classes have run by the description that the function gives."""

    @staticmethod
    def blank(roots: dict[int, Any]) -> "Mentions":
        """Our own code asks whether `F.linear` and the like have been patched."""
        roots = {id(Tensor): Tensor, id(F): F, **roots}
        return Mentions({}, {}, {"forward", "__call__"}, {}, roots, {})

    def key(self) -> tuple:
        """A survey goes through them in this order."""
        return frozenset(self.lines), frozenset(self.attributes), *[(*x,) for x in self[3:]]


class Findings(NamedTuple):
    guard: Guard
    places: list[tuple[dict, Any]]
    """Of tensors, which may be others at each call."""
    objects: list[tuple[int, Any]]
    """Each with its place in the facts."""


class Conditions:
    """Tells whether a survey would still give the same `facts`. It does not hold the module."""

    def __init__(
        self, module: nn.Module, mentions: Mentions, facts: tuple, findings: Findings
    ) -> None:
        state, (guard, places, self._objects) = vars(module), findings
        self.mentions, self.facts, self._check = mentions, facts, Check(guard, module)
        self._keys = list(state)
        self._holders = [None if table is state else table for table, _ in places]
        self._names = [name for _, name in places]
        self.numbers = {id(value): number for number, value in self._objects}
        """The objects are held, so that no other gets one of these identities."""

    def tensors(self, module: nn.Module) -> list[Any] | None:
        """What lies now where the survey found tensors. None if anything else has changed."""
        state = vars(module)
        if list(state) != self._keys or not self._check.holds(module):
            return None
        holders = [state if table is None else table for table in self._holders]
        return list(map(dict.get, holders, self._names))
