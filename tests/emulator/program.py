"""The Python source that a trace becomes."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import values

_REGISTERS = re.compile(r"\bv\d+\b")
_KERNELS = str(Path("torch_hopper", "kernels"))


class _Statement(NamedTuple):
    lines: list[str]
    depth: int
    only_defines: tuple[str, ...]
    """If not empty, the statement has no effect but on these registers."""
    origin: tuple


def _origin():
    frame, places = sys._getframe(2), []
    while frame and len(places) < 5:
        if _KERNELS in frame.f_code.co_filename:
            places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(places)


class Program:
    current: "Program"

    def __init__(self):
        Program.current = self
        self._statements, self._names, self._count = [], {}, 0
        self._scope = {"np": np, **vars(values)}
        self.masks, self.block = ["ALL"], 0
        """`block` changes wherever control flow branches or joins."""

    @property
    def mask(self):
        return self.masks[-1]

    def fresh(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def name_of(self, constant):
        key = (type(constant), constant.tobytes()) if isinstance(constant, np.generic) else constant
        if key not in self._names:
            self._names[key] = self.fresh("c")
            self._scope[self._names[key]] = constant
        return self._names[key]

    def emit(self, *lines, only_defines=()):
        self._statements.append(_Statement(lines, len(self.masks), only_defines, _origin()))

    @contextmanager
    def nested(self, header, mask):
        self.emit(header)
        self.masks.append(mask)
        self.block += 1
        self.emit("pass")
        yield
        self.masks.pop()
        self.block += 1

    def finish(self, parameters):
        """The function. Like the compiler, it drops what nothing uses, loads included."""
        used, kept = set(), []
        for statement in reversed(self._statements):
            if not statement.only_defines or not used.isdisjoint(statement.only_defines):
                used.update(*map(_REGISTERS.findall, statement.lines))
                kept += [
                    (" " * statement.depth + line, statement.origin)
                    for line in statement.lines[::-1]
                ]
        lines, self._origins = zip(
            *[(f"def run({', '.join(parameters)}):", ()), *kept[::-1]], strict=True
        )
        exec("\n".join(lines), self._scope)
        self._statements.clear()
        return self._scope["run"]

    def describe(self, line):
        """The kernel's lines from which a line of the function came, innermost first."""
        places = (
            f"{file.split(_KERNELS)[1][1:]}:{number}" for file, number in self._origins[line - 1]
        )
        return " < ".join(places)
