"""Copies a function so that it calls other functions. The code that others run stays as it is."""

import dis
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from .attributes import home_of
from .guards import MISSING, Guard
from .verdicts import Unsuitable


def _global_names(code: CodeType, *instructions: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in instructions)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner, *instructions)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not set
        return MISSING


class Substitution:
    """Follows globals and closures, and copies each function on a way to one that is replaced.

    Args:
        guard: gets all that the copies have taken from their originals.
        unwrap: gives the function that a callable object stands for, or else its argument.
        replace: gives the replacement of a function, or None.
    """

    def __init__(
        self,
        guard: Guard,
        unwrap: Callable[[Any], Any],
        replace: Callable[[FunctionType], Callable | None],
    ) -> None:
        self._guard, self._unwrap, self._replace = guard, unwrap, replace
        self._done: dict[FunctionType, Callable] = {}

    def of(self, value: Any) -> Any:
        """The value itself, if it reaches nothing that is replaced."""
        function = self._unwrap(value)
        if not isinstance(function, FunctionType):
            return value
        package = home_of(function).partition(".")[0]
        if package in ("torch", "torch_hopper") or package in sys.stdlib_module_names:
            return value
        if function not in self._done:
            self._done[function] = function  # which ends a recursion
            self._done[function] = self._replace(function) or self._copy(function)
        return value if self._done[function] is function else self._done[function]

    def _copy(self, function: FunctionType) -> FunctionType:
        guard, code, cells = self._guard, function.__code__, function.__closure__ or ()
        names = list(dict.fromkeys(_global_names(code, "LOAD_GLOBAL")))
        found = [*(function.__globals__.get(x, MISSING) for x in names), *map(_content, cells)]
        values = list(map(self.of, found))
        if all(new is old for new, old in zip(values, found, strict=True)):
            return function
        if any(_global_names(code, "STORE_GLOBAL", "DELETE_GLOBAL")):
            raise Unsuitable(f"it has a side effect: {code.co_name} sets a global")
        # It has no `__name__`, by which Dynamo would look the globals up in their real module.
        scope = {"__builtins__": function.__globals__["__builtins__"]}
        for name, value in zip(names, values, strict=False):
            if guard.entry(function.__globals__, name) is not MISSING:
                scope[name] = value
        closure = []
        for cell, value in zip(cells, values[len(names) :], strict=True):
            if value is not _content(cell):
                guard.attribute(cell, "cell_contents")
                cell = CellType(value)
            closure.append(cell)
        guard.attribute(function, "__code__")
        defaults = guard.attribute(function, "__defaults__")
        copy = FunctionType(code, scope, function.__name__, defaults, tuple(closure))
        copy.__kwdefaults__ = guard.attribute(function, "__kwdefaults__")
        return copy
