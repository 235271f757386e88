"""The names that each line of a function mentions, by its bytecode."""

import dis
import re
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

BY_NAME = "getattr", "hasattr"
_OF_SCOPE = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"}
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_STORES_OF_CELLS = {"STORE_DEREF", "DELETE_DEREF"}
_FILLERS = {"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"}
_VARIABLE = r"LOAD_(FAST|DEREF|GLOBAL)\w* (LOAD_ATTR )*"
_DEFAULT = rf"(CALL2|({_VARIABLE}|LOAD_CONST |LOAD_SMALL_INT )CALL3) "
_WITH_CONSTANT_NAME = re.compile(rf"{_VARIABLE}LOAD_CONST {_DEFAULT}")
_ON_A_LOCAL = re.compile(rf"LOAD_(FAST|DEREF)\w* (CALL1 |{_VARIABLE}{_DEFAULT})")
_IS_SIMPLE = re.compile("LOAD_(FAST|DEREF|CONST|SMALL_INT)")
_NAME_POSITIONS = {"BINARY_SUBSCR ": 1, "BINARY_OP ": 1, "CALL1 ": 1, "CALL2 ": 1, "CALL3 ": 2}
"""Counted back from the last argument."""
_LONGEST_CALL = 16


class Line(NamedTuple):
    """An operand is the name of a local variable, or "" for any other expression."""

    attributes: set[str]
    strings: set[str]
    globals: set[str]
    imports: set[str]
    deleted: set[str]
    stored: set[tuple[str, str]]
    """The attributes that it sets or deletes, after their operands. Outer variables have ""."""
    searched: set[str]
    """The operands from which it reads attributes whose names are no constants."""
    probed: set[tuple[str, str]]
    """The attributes that it tests for, each after the variable or attribute that may have it."""
    identified: set[str]
    """The operands whose identity or exact class it asks for."""
    nested: set[str]
    """Its calls and subscripts that take, where a name would stand, no variable or constant."""

    @staticmethod
    def blank() -> "Line":
        return Line(*(set() for _ in Line._fields))


def _spelling(step: dis.Instruction) -> str:
    return f"CALL{step.arg} " if step.opname in ("CALL", "CALL_FUNCTION") else f"{step.opname} "


def _singly(step: dis.Instruction) -> list[dis.Instruction]:
    """Since Python 3.13, one instruction may load two variables."""
    if step.opname.count("LOAD_FAST") == 2:
        return [step._replace(argval=name) for name in step.argval]
    return [] if step.opname in _FILLERS else [step]


def _note_builtin(line: Line, name: str, following: list[dis.Instruction]) -> None:
    spelling = "".join(map(_spelling, following))
    operand = following[0].argval if _ON_A_LOCAL.match(spelling) else ""
    if name in BY_NAME and _WITH_CONSTANT_NAME.match(spelling):
        at = [step.opname for step in following].index("LOAD_CONST")
        line.attributes.add(following[at].argval)
        line.probed.add((following[at - 1].argval, following[at].argval))
    elif name in BY_NAME:
        line.searched.add(operand)
    elif name != "id" or not operand:  # a survey tells whether one address can mean anything
        line.identified.add(operand)


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int, Line]:
    lines: dict[int, Line] = defaultdict(Line.blank)
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps = []
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        steps += [(lines[number], part) for part in _singly(step)]
    for at, (line, step) in enumerate(steps):
        kind, value = step.opname, step.argval
        if kind in _STORES or (kind in _STORES_OF_CELLS and value in code.co_freevars):
            is_on_local = kind == "STORE_ATTR" and _IS_SIMPLE.match(steps[at - 1][1].opname)
            line.stored.add((steps[at - 1][1].argval if is_on_local else "", value))
        if kind in _OF_SCOPE:
            line.globals.add(value)
            if value in (*BY_NAME, "type", "id", "callable"):
                _note_builtin(line, value, [x for _, x in steps[at + 1 : at + _LONGEST_CALL]])
        elif kind == "IMPORT_NAME":
            line.imports.add("." * steps[at - 2][1].argval + value)
            line.attributes.update(value.split("."))
        elif kind == "DELETE_ATTR":
            line.deleted.add(value)
        elif step.opcode in dis.hasname:
            line.attributes.add(value)
        elif kind == "MATCH_CLASS":
            line.searched.add("")
        elif kind == "IS_OP" and steps[at - 1][1].opname != "LOAD_CONST":
            line.identified.add("")
        elif taken := _NAME_POSITIONS.get(_spelling(step)):
            if not all(_IS_SIMPLE.match(x.opname) for _, x in steps[at - taken : at]):
                line.nested.add(kind)
        elif kind == "LOAD_CONST" and type(value) is str:
            line.strings.add(value)
    return lines
