"""Translates a mask function for the small machine in `kernels/attention/mask_bits.py`.

That machine has an accumulator and a few slots. An instruction takes one operand from a source:

    bits 0 to 7   the opcode        bits 8 to 15   the source        bits 32 to 63   a literal

What depends on the query alone, or on the key alone, is computed once for each, by instructions
with the bit `NARROW`. They have an accumulator of their own, which "spread" copies to all scores.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int32, c_int64
from functools import lru_cache
from typing import NamedTuple

from .nodes import BITWISE, CLAMPS, COMPARISONS, FLOATS, Node
from .parts import FULL, PARTIAL
from .programs import Program, parsed
from .ranges import INTEGERS, POSITIONS, wrapped

MAX_INSTRUCTIONS = 128
SLOTS = 6
NARROW = 1 << 16
SOURCES = ("literal", "slot", *POSITIONS)
_OF_NUMBERS = ("add", "sub", "mul", "min", "max", *COMPARISONS, "abs")
SHORT_OPCODES = (
    *("take", "save", "spread query", "spread key"),
    *(f"int {name}" for name in (*BITWISE, *_OF_NUMBERS, "shl", "shr", "floordiv", "to_float")),
    "int index",
    *(f"load {dtype}" for dtype in ("bool", "int32", "bfloat16", "float16", "float32")),
    *(f"float {name}" for name in (*_OF_NUMBERS, "div", "floor", "bfloat16", "float16")),
)
"""Those of the machine with 32 bits. `float bfloat16` rounds to that dtype."""
OPCODES = (
    *SHORT_OPCODES,
    *("load int64", "float to_int", "float to_double", "int to_double"),
    *(f"double {name}" for name in (*_OF_NUMBERS, "div", "floor", "to_int", "to_float")),
)
_COMMUTATIVE = ("add", "mul", "min", "max", "eq", *BITWISE)


class Layout(NamedTuple):
    """Of a tensor. Strides count elements."""

    sizes: Sequence[int]
    strides: Sequence[int]


class Code(NamedTuple):
    instructions: tuple[int, ...]
    is_long: bool
    """Whether it needs values of 64 bits. A literal keeps its sign there."""
    slots: int


class Blocks(NamedTuple):
    """Where a cell holds several of the user's blocks: the grid of their states, which comes after
    the function's own tensors, and a block's queries and keys."""

    layout: Layout
    size: Sequence[int]


def _within_blocks(program: Program, tensor: int, size: Sequence[int]) -> None:
    """Makes the function count only in partial blocks."""
    indices = [program.add("int", name) for name in POSITIONS]
    for dim, side in enumerate(size, 2):
        indices[dim] = program.add("int", "floordiv", indices[dim], program.constant(side, "int"))
    state = program.add("int", "load", *indices, detail=f"{tensor}.int32")
    is_full, is_partial = (
        program.add("bool", "eq", state, program.constant(code, "int")) for code in (FULL, PARTIAL)
    )
    # A second operand is computed first, so the function has all slots to itself.
    is_shown = program.add("bool", "and", is_partial, program.result)
    program.set_result(program.add("bool", "or", is_full, is_shown))


class Unsuitable(ValueError):
    """The machine cannot run this function, or not exactly."""

    def __init__(self, what: str) -> None:
        super().__init__(f"torch_hopper: mask_mod uses {what}, which no kernel can run")


class _Translation:
    def __init__(self, program: Program, layouts: Sequence[Layout], is_long: bool) -> None:
        self._program, self._layouts, self._lowered = program, layouts, dict[int, int]()
        self._wide, self._bits = dict[int, int](), 64 if is_long else 32
        for number in program.used:
            self._lowered[number] = self._lower(number)
        self._uses, self._slots = Counter[int](), dict[int, int]()
        self.code: list[int] = []
        self.most_slots = 0
        result = self._widened(self._lowered[program.result])
        self._count(result)
        self._compute(0, result)

    def _lower(self, number: int) -> int:
        """To nodes of at most two operands."""
        program, node = self._program, self._program.nodes[number]
        operands = [self._lowered[operand] for operand in node.operands]

        def integer(operation: str, *of: int) -> int:
            return program.add("int", operation, *of)

        def constant(value: int) -> int:
            low = wrapped(value, "int32")
            rest, high = program.constant(low, "int"), wrapped(value - low >> 32, "int32")
            if not high:
                return rest
            return integer("add", integer("shl", constant(high), constant(32)), rest)

        if node.kind == "int" and node.constant is not None:
            return constant(int(node.constant))
        if node.kind == "double" and node.constant is not None:
            bits = c_int64.from_buffer(c_double(node.constant)).value
            return program.add("double", "copy", constant(bits))
        if node.operation == "detach":
            return operands[0]
        if node.operation == "mod":
            whole = integer("mul", integer("floordiv", *operands), operands[1])
            return integer("sub", operands[0], whole)
        if node.operation == "narrow" and node.kind == "int":
            low, high = INTEGERS[node.dtype]
            places = constant(self._bits - (high - low).bit_length())
            signed = integer("shr", integer("shl", operands[0], places), places)
            return signed if low else integer("and", operands[0], constant(high))
        if node.operation == "where":
            condition, chosen, other = operands
            ones = integer("mul", condition, constant(-1))
            bits = integer("xor", integer("and", integer("xor", chosen, other), ones), other)
            return program.add(node.kind, "copy", bits)
        if node.operation == "load":
            offset = constant(0)
            for index, size, stride in zip(operands, *self._layouts[node.tensor], strict=True):
                inside = integer("index", index, constant(size))
                term = integer("mul", inside, constant(stride))
                offset = integer("add", offset, term) if stride and size > 1 else offset
            operands = [offset]
        operation = CLAMPS.get(node.operation, node.operation)
        return program.add(node.kind, operation, *operands, detail=node.detail)

    def _widened(self, number: int) -> int:
        """The node that has this one's value for each score."""
        program, node = self._program, self._program.nodes[number]
        if node.operands and number not in self._wide:
            if {"query", "key"} <= program.inputs[number]:
                operands = map(self._widened, node.operands)
                wide = program.add(node.kind, node.operation, *operands, detail=node.detail)
            else:
                side = "key" if "key" in program.inputs[number] else "query"
                wide = program.add(node.kind, "spread", number, detail=side)
            self._wide[number] = wide
        return self._wide.get(number, number)

    def _count(self, number: int) -> None:
        self._uses[number] += 1
        if self._uses[number] == 1:
            for operand in self._program.nodes[number].operands:
                self._count(operand)

    def _is_at_hand(self, number: int) -> bool:
        return number in self._slots or not self._program.nodes[number].operands

    def _emit(self, width: int, opcode: str, source: str = "literal", literal: int = 0) -> None:
        if opcode not in OPCODES:
            raise Unsuitable(f"`{opcode}`")
        self.code.append(OPCODES.index(opcode) | SOURCES.index(source) << 8 | width | literal << 32)

    def _use(self, width: int, opcode: str, number: int) -> None:
        node = self._program.nodes[number]
        if number in self._slots:
            self._emit(width, opcode, "slot", self._slots[number])
            self._uses[number] -= 1
            if not self._uses[number]:
                del self._slots[number]
        elif node.constant is None:
            self._emit(width, opcode, node.operation)
        else:
            packed = c_float(node.constant) if node.kind == "float" else c_int32(int(node.constant))
            self._emit(width, opcode, "literal", c_int32.from_buffer(packed).value)

    def _save(self, width: int, number: int) -> None:
        if not (free := set(range(SLOTS)) - set(self._slots.values())):
            raise Unsuitable("too many values at once")
        self._slots[number] = min(free)
        self.most_slots = max(self.most_slots, len(self._slots))
        self._emit(width, "save", literal=min(free))

    def _opcode(self, node: Node) -> str:
        if node.operation == "load":
            return "load int64" if node.kind == "double" else f"load {node.dtype}"
        kind = self._program.nodes[node.operands[0]].kind
        kind = kind if kind in FLOATS and node.operation not in BITWISE else "int"
        return f"{kind} {node.dtype if node.operation == 'narrow' else node.operation}"

    def _compute(self, width: int, number: int, stays: bool = True) -> None:
        """Into the accumulator. Unless it `stays` there for one use, all uses read its slot.

        `width` is 0 or `NARROW`.
        """
        node = self._program.nodes[number]
        if self._is_at_hand(number):
            return self._use(width, "take", number)
        first, *rest = node.operands
        if rest and node.operation in _COMMUTATIVE and self._is_at_hand(first):
            first, rest = rest[0], [first]
        if rest and not self._is_at_hand(rest[0]):
            self._compute(width, rest[0], stays=False)
        self._compute(NARROW if node.operation == "spread" else width, first)
        opcode = self._opcode(node)
        if node.operation == "load":
            self._emit(width, opcode, literal=node.tensor)
        elif node.operation == "spread":
            self._emit(width, f"spread {node.detail}")
        elif rest:
            self._use(width, opcode, rest[0])
        elif node.operation != "copy":
            self._emit(width, opcode)
        self._uses[number] -= stays
        if self._uses[number]:
            self._save(width, number)


@lru_cache(maxsize=256)
def translated(text: str, layouts: tuple[Layout, ...], blocks: Blocks | None) -> Code:
    program = Program(text)
    if blocks:
        _within_blocks(program, len(layouts), blocks.size)
        layouts += (blocks.layout,)
    has_doubles = any(program.nodes[number].kind == "double" for number in program.used)
    is_far = any(sum(map(operator.mul, *layout)) >= 2**31 for layout in layouts)
    is_long = bool(program.long_nodes) or has_doubles or is_far
    translation = _Translation(program, layouts, is_long)
    if len(translation.code) > MAX_INSTRUCTIONS:
        raise Unsuitable("too many operations")
    return Code(tuple(translation.code), is_long, translation.most_slots)


@lru_cache(maxsize=256)
def can_run(text: str) -> bool:
    """With tensors of any layout. They share the most steps if alike, and else the fewest."""
    ranks = [*parsed(text).ranks, 4]
    for spread in (0, 8):
        dims = [range(2 + spread * i, 2 + spread * i + rank) for i, rank in enumerate(ranks)]
        *layouts, grid = (Layout(sizes, sizes) for sizes in dims)
        try:
            translated(text, tuple(layouts), Blocks(grid, (3, 3)))
        except Unsuitable:
            return False
    return True
