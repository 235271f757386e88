"""Turns inline PTX into Python that calls the models of its instructions."""

import inspect
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from .program import Program

_TYPES = {"f": np.float32, "i": np.int32, "u": np.uint32, "l": np.int64, "p": np.bool_}
_TOKENS = re.compile(r"[\[\]{}]|[^\s,\[\]{}]+")
_MODELS = []


class _Model(NamedTuple):
    pattern: re.Pattern
    result: str
    operands: str
    function: object
    is_effect: bool


def models(pattern, signature, is_effect=True):
    """Registers a function for the opcodes that match.

    `signature` is the type of the result, if any, a colon, and the type of each operand: float,
    int, unsigned, long, predicate, or `*` for any. The last one repeats. The function takes the
    warp and its active lanes if it `is_effect`, then the pattern's groups, and then the operands.
    One that may block is a generator.
    """

    def register(function):
        _MODELS.append(_Model(re.compile(pattern), *signature.split(":"), function, is_effect))
        return function

    return register


def computes(pattern, signature):
    return models(pattern, signature, is_effect=False)


@cache
def _find(opcode):
    for model in _MODELS:
        if match := model.pattern.fullmatch(opcode):
            return model, [repr(group) for group in match.groups()]
    raise NotImplementedError(f"the emulator has no model of {opcode}")


def _nest(tokens):
    """A vector becomes a tuple. An address stays a token, unless it has coordinates."""
    items = []
    for token in tokens:
        if token in "]}":
            return items[0] if token == "]" and len(items) == 1 else tuple(items)
        items.append(_nest(tokens) if token in "[{" else token)
    return tuple(items)


@cache
def _statements(text):
    """A spin on an mbarrier loses its label and its branch, as the model of the wait blocks."""
    body = text.strip()[1:-1] if text.startswith("{") else text
    statements = []
    for line in map(str.strip, re.sub(r"\w+: ", "", body).split(";")):
        if line and not line.startswith(".reg") and " bra " not in line:
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?(\S+)(.*)", line).groups()
            operands = _nest(iter(_TOKENS.findall(rest)))
            if opcode.startswith("mov.") and tuple in map(type, operands):
                opcode = opcode.replace("mov", "split" if type(operands[0]) is tuple else "join")
            statements.append((guard, opcode, operands))
    return statements


def _viewed(expression, has, wanted):
    same = None in (has, wanted) or np.dtype(has).itemsize != np.dtype(wanted).itemsize
    return expression if same or has is wanted else f"{expression}.view(np.{wanted.__name__})"


class _Translation:
    def __init__(self, operands):
        self.program, self.lines = Program.current, []
        self.registers = {f"${i}": (value.name, value.dtype) for i, value in enumerate(operands)}

    def read(self, operand, dtype):
        if isinstance(operand, tuple):
            return f"({''.join(f'{self.read(item, dtype)}, ' for item in operand)})"
        if operand.startswith("%"):
            return repr(operand)
        name, _, offset = operand.partition("+")
        if name not in self.registers:
            return self.program.name_of(np.array(int(name)).astype(dtype or np.int32)[()])
        variable, has = self.registers[name]
        return f"({variable} + {offset})" if offset.strip("0") else _viewed(variable, has, dtype)

    def write(self, operand, dtype, call, mask):
        """With a `mask`, the other lanes keep their values."""
        names = [
            name.removeprefix("_|")
            for name in (operand if isinstance(operand, tuple) else [operand])
        ]
        for name in names:
            self.registers.setdefault(name, (f"t_{name}", dtype))
        targets = [self.registers[name] for name in names]
        comma = "," * isinstance(operand, tuple)
        if not mask and all(has is dtype or dtype is None for _, has in targets):
            return [f"{', '.join(variable for variable, _ in targets)}{comma} = {call}"]
        lines = [f"{', '.join(f'r{i}' for i in range(len(names)))}{comma} = {call}"]
        for index, (variable, has) in enumerate(targets):
            new = _viewed(f"r{index}", dtype, has)
            lines.append(f"{variable} = {f'blend({mask}, {new}, {variable})' if mask else new}")
        return lines

    def add(self, guard, opcode, operands):
        (model, groups), mask = _find(opcode), "guarded" if guard else self.program.mask
        sources = [x for x in operands[bool(model.result) :] if x != "_"]
        types = (
            _TYPES.get(letter)
            for letter in model.operands.ljust(len(sources), model.operands[-1:] or "*")
        )
        arguments = [*["warp", mask] * model.is_effect, *groups, *map(self.read, sources, types)]
        if opcode.startswith("wgmma.mma"):  # which also reads its result, if that has a value yet
            arguments.append(self.read(operands[0], None) if self.has_accumulator else "None")
            self.has_accumulator = True
        call = f"{self.program.name_of(model.function)}({', '.join(arguments)})"
        if inspect.isgeneratorfunction(model.function):
            call = f"(yield from {call})"
        lines = [call]
        if model.result:
            lines = self.write(operands[0], _TYPES.get(model.result), call, guard and mask)
        if guard:
            lanes = f"narrow({self.program.mask}, {self.read(guard, None)})"
            lines = [f"if (guarded := {lanes}) is not None:", *(f" {line}" for line in lines)]
        self.lines += lines


def emit(text, results, tied, inputs, pure):
    translation, statements = _Translation([*results, *inputs]), _statements(text)
    translation.has_accumulator = bool(tied)
    if tied:
        new, old = (
            ", ".join(value.name for value in side) for side in (results[-len(tied) :], tied)
        )
        settled = (
            f"{old},"
            if text
            else f"{translation.program.name_of(_find('pin')[0].function)}(({old},))"
        )
        translation.lines.append(f"{new}, = {settled}")
    for statement in statements:
        translation.add(*statement)
    only_loads = statements and all(re.match(r"ld\.(?!volatile)", s[1]) for s in statements)
    names = tuple(value.name for value in results) if pure or only_loads else ()
    translation.program.emit(*translation.lines, only_defines=names)
