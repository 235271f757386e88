"""The names that each line of a function mentions, by its bytecode."""

import dis
import re
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

BY_NAME = "getattr", "hasattr"
_OF_SCOPE = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"}
_FILLERS = {"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"}
_VARIABLE = r"LOAD_(FAST|DEREF|GLOBAL)\w* (LOAD_ATTR )*"
_WITH_CONSTANT_NAME = re.compile(
    rf"{_VARIABLE}LOAD_CONST (CALL2|({_VARIABLE}|LOAD_CONST |LOAD_SMALL_INT )CALL3) "
)
_LONGEST_CALL = 16


class Line(NamedTuple):
    attributes: set[str]
    strings: set[str]
    globals: set[str]
    imports: set[str]
    computed: set[str]
    """The means by which it reads attributes whose names are no constants."""
    deleted: set[str]


def _spelling(step: dis.Instruction) -> str:
    return f"CALL{step.arg} " if step.opname in ("CALL", "CALL_FUNCTION") else f"{step.opname} "


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int, Line]:
    lines: dict[int, Line] = defaultdict(lambda: Line(*(set() for _ in Line._fields)))
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps = []
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        steps += [] if step.opname in _FILLERS else [(lines[number], step)]
    for at, (line, step) in enumerate(steps):
        value = step.argval
        if step.opname in _OF_SCOPE:
            line.globals.add(value)
            following = (_spelling(x) for _, x in steps[at + 1 : at + _LONGEST_CALL])
            if value in BY_NAME and not _WITH_CONSTANT_NAME.match("".join(following)):
                line.computed.add(value)
            elif value in BY_NAME:
                name = next(x for _, x in steps[at:] if x.opname == "LOAD_CONST")
                line.attributes.add(name.argval)
        elif step.opname == "IMPORT_NAME":
            line.imports.add("." * steps[at - 2][1].argval + value)
            line.attributes.update(value.split("."))
        elif step.opname == "DELETE_ATTR":
            line.deleted.add(value)
        elif step.opcode in dis.hasname:
            line.attributes.add(value)
        elif step.opname == "MATCH_CLASS":
            line.computed.add("match")
        elif step.opname == "LOAD_CONST" and type(value) is str:
            line.strings.add(value)
    return lines
