"""Derives a kernel's signature from the `runtime` fields of its spec and its parts.

A kernel is called with a tensor that gives the device and the stream, each address, each table, and
one tuple of all other scalars. That tuple repeats from call to call, so a plan converts it once.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_origin, get_type_hints

from .base import Address, Part

_Part = TypeVar("_Part", bound=Part)


class Argument(NamedTuple):
    path: str
    """The Python expression that finds it in `spec`."""
    hint: Any
    length: int | None = None
    """Of a table."""

    @property
    def stands_alone(self) -> bool:
        return self.hint == Address or self.length is not None


def _mapped(value: Any, hint: Any, path: str, change: Callable[[Argument], Any]) -> Any:
    """`value` with `change` of each of its run-time arguments in that one's place."""
    if isinstance(value, Part):
        changed = {
            f.name: _mapped(getattr(value, f.name), f.type, f"{path}.{f.name}", change)
            for f in fields(value)
            if not f.compare or isinstance(getattr(value, f.name), Part | tuple)
        }
        return replace(value, **changed)
    if hasattr(hint, "_fields"):
        hints = get_type_hints(hint, include_extras=True).items()
        return hint(*(_mapped(getattr(value, n), h, f"{path}.{n}", change) for n, h in hints))
    if get_origin(hint) is not tuple:
        return change(Argument(path, hint))
    if all(isinstance(item, Part) for item in value):
        return tuple(_mapped(part, Part, f"{path}[{i}]", change) for i, part in enumerate(value))
    return change(Argument(path, hint, len(value)))


@cache
def signature(spec: Part) -> tuple[list[Argument], list[Argument]]:
    """The arguments that are passed by themselves, and those in the last tuple."""
    found: list[Argument] = []
    _mapped(spec, Part, "spec", found.append)
    return [a for a in found if a.stands_alone], [a for a in found if not a.stands_alone]


@cache
def packer(spec: Part) -> Callable[[Part], tuple]:
    """Takes an equal spec, and gives its kernel's arguments. It is generated, to save host time."""

    def listed(arguments: list[Argument]) -> str:
        return "".join(f"{argument.path}, " for argument in arguments)

    alone, together = signature(spec)
    return eval(f"lambda spec: ({listed(alone)}({listed(together)}))")


def bind(spec: _Part, packed: tuple) -> _Part:
    """The inverse of `packer`: the spec with these values in its run-time fields."""
    alone, together = signature(spec)
    pairs: Iterator[tuple[Argument, Any]] = zip(
        [*alone, *together], [*packed[:-1], *packed[-1]], strict=True
    )
    return _mapped(spec, Part, "spec", dict(pairs).__getitem__)
