"""Translates a mask function for the small machine in `kernels/attention/mask_bits.py`.

That machine has an accumulator and a few slots. An instruction takes one operand from a source:

    bits 0 to 7   the opcode        bits 8 to 15   the source        bits 32 to 63   a literal
"""

import struct
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .attention_parts import FULL, PARTIAL
from .attention_programs import APPROXIMATE, BITWISE, COMPARISONS, LOAD_KINDS, POSITIONS, Program

MAX_INSTRUCTIONS = 128
SLOTS = 6
SOURCES = ("literal", "slot", *POSITIONS)
_OF_NUMBERS = ("add", "sub", "mul", "min", "max", *COMPARISONS, "abs")
OPCODES = (
    *("take", "save"),
    *(f"int {name}" for name in (*BITWISE, *_OF_NUMBERS, "shl", "shr", "floordiv", "to_float")),
    "int index",
    *(f"load {dtype}" for dtype in LOAD_KINDS if dtype != "float64"),
    *(f"float {name}" for name in (*_OF_NUMBERS, "div", "to_int")),
)
_COMMUTATIVE = ("add", "mul", "min", "max", "eq", *BITWISE)


class Layout(NamedTuple):
    """Of a tensor. Strides count elements."""

    sizes: Sequence[int]
    strides: Sequence[int]


class Blocks(NamedTuple):
    """Where a cell holds several of the user's blocks: the grid of their states, which comes after
    the function's own tensors, and a block's queries and keys."""

    layout: Layout
    size: Sequence[int]


def _within_blocks(program: Program, tensor: int, size: Sequence[int]) -> None:
    """Makes the function count only in partial blocks."""
    indices = [program.add("int", name) for name in POSITIONS]
    for dim, own in enumerate(size, 2):
        indices[dim] = program.add("int", "floordiv", indices[dim], program.constant(own, "int"))
    state = program.add("int", "load", *indices, detail=f"{tensor}.int32")
    is_full, is_partial = (
        program.add("bool", "eq", state, program.constant(own, "int")) for own in (FULL, PARTIAL)
    )
    is_shown = program.add("bool", "and", program.result, is_partial)
    program.set_result(program.add("bool", "or", is_shown, is_full))


class Unsuitable(ValueError):
    """The machine cannot run this function, or not exactly."""

    def __init__(self, what: str) -> None:
        super().__init__(f"torch_hopper: mask_mod uses {what}, which no kernel can run")


class _Translation:
    def __init__(self, program: Program, layouts: Sequence[Layout]) -> None:
        self._program, self._layouts, self._lowered = program, layouts, dict[int, int]()
        for number in program.used:
            self._lowered[number] = self._lower(number)
        self._uses, self._slots = Counter[int](), dict[int, int]()
        self.code: list[int] = []
        self._count(self._lowered[program.result])
        self._compute(self._lowered[program.result])

    def _lower(self, number: int) -> int:
        """To nodes of at most two operands."""
        program, node = self._program, self._program.nodes[number]
        operands = [self._lowered[operand] for operand in node.operands]

        def integer(operation: str, *of: int) -> int:
            return program.add("int", operation, *of)

        if node.operation in APPROXIMATE:
            raise Unsuitable(f"`{node.operation}`")
        if node.operation == "where":
            condition, chosen, other = operands
            ones = integer("mul", condition, program.constant(-1, "int"))
            bits = integer("xor", integer("and", integer("xor", chosen, other), ones), other)
            return program.add(node.kind, "copy", bits)
        if node.operation == "load":
            offset = program.constant(0, "int")
            for index, size, stride in zip(operands, *self._layouts[node.tensor], strict=True):
                inside = integer("index", index, program.constant(size, "int"))
                term = integer("mul", inside, program.constant(stride, "int"))
                offset = integer("add", offset, term) if stride and size > 1 else offset
            operands = [offset]
        return program.add(node.kind, node.operation, *operands, detail=node.detail)

    def _count(self, number: int) -> None:
        self._uses[number] += 1
        if self._uses[number] == 1:
            for operand in self._program.nodes[number].operands:
                self._count(operand)

    def _is_at_hand(self, number: int) -> bool:
        return number in self._slots or not self._program.nodes[number].operands

    def _emit(self, opcode: str, source: str = "literal", literal: int = 0) -> None:
        self.code.append(OPCODES.index(opcode) | SOURCES.index(source) << 8 | literal << 32)

    def _use(self, opcode: str, number: int) -> None:
        node = self._program.nodes[number]
        if number in self._slots:
            self._emit(opcode, "slot", self._slots[number])
            self._uses[number] -= 1
            if not self._uses[number]:
                del self._slots[number]
        elif node.constant is None:
            self._emit(opcode, node.operation)
        else:
            packed = struct.pack("f" if node.kind == "float" else "i", node.constant)
            self._emit(opcode, "literal", struct.unpack("i", packed)[0])

    def _save(self, number: int) -> None:
        if not (free := set(range(SLOTS)) - set(self._slots.values())):
            raise Unsuitable("too many values at once")
        self._slots[number] = min(free)
        self._emit("save", literal=min(free))

    def _compute(self, number: int, stays: bool = True) -> None:
        """Into the accumulator. Unless it `stays` there for one use, all uses read its slot."""
        node = self._program.nodes[number]
        if self._is_at_hand(number):
            return self._use("take", number)
        first, *rest = node.operands
        if rest and node.operation in _COMMUTATIVE and self._is_at_hand(first):
            first, rest = rest[0], [first]
        if rest and not self._is_at_hand(rest[0]):
            self._compute(rest[0], stays=False)
        self._compute(first)
        takes_floats = self._program.nodes[first].kind == "float" and node.operation not in BITWISE
        opcode = f"{'float' if takes_floats else 'int'} {node.operation}"
        if node.operation == "load":
            self._emit(f"load {node.dtype}", literal=node.tensor)
        elif rest:
            self._use(opcode, rest[0])
        elif node.operation != "copy":
            self._emit(opcode)
        self._uses[number] -= stays
        if self._uses[number]:
            self._save(number)


@lru_cache(maxsize=256)
def translated(text: str, layouts: tuple[Layout, ...], blocks: Blocks | None) -> tuple[int, ...]:
    """The instructions."""
    program = Program(text)
    if blocks:
        _within_blocks(program, len(layouts), blocks.size)
        layouts += (blocks.layout,)
    for sizes, strides in layouts:
        if sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) >= 2**31:
            raise Unsuitable("a tensor that spans 2**31 elements or more")
    code = _Translation(program, layouts).code
    if len(code) > MAX_INSTRUCTIONS:
        raise Unsuitable("too many operations")
    return tuple(code)
