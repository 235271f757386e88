"""A user's score function, traced into the kernel.

Each node is computed once for each distinct set of operands. So what depends on the query alone is
computed twice a block, and what depends on the key once a column. Integers are kept as a base plus
a known offset, which makes `query - key` the same for scores on one diagonal. They have 32
bits wherever the program proves that enough.
"""

import operator
from collections.abc import Callable, Sequence
from ctypes import c_float
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ....specs.attention import parts
from ....specs.attention.derivatives import CLOSED_BOUNDS
from ....specs.attention.nodes import Node
from ....specs.attention.programs import parsed
from ....specs.attention.ranges import POSITIONS, wrapped
from ...common import ptx
from ...common.dsl import Boolean, Float32, Float64, Int32, Int64, Value, select
from ...common.wgmma import column_of, row_of
from ..operations import (
    ELEMENT_BYTES,
    index_into,
    load_element,
    narrowed,
    operation_of,
    wrapping_abs,
)
from ..work import Block
from .learning import add_gradient
from .score_change import ScoreChange

_TYPES = {"bool": Boolean, "float": Float32, "double": Float64}
_CONSTANTS: dict[type, Callable] = {
    Boolean: bool,
    Int32: lambda value: wrapped(value, "int32"),
    Int64: lambda value: wrapped(value, "int64"),
    Float32: lambda value: c_float(value).value,
    Float64: float,
}


class _Term(NamedTuple):
    """A traced value, by its place in a list, plus a number. A constant has only the number."""

    base: int | None
    offset: int | float = 0


class ScoreFunction(ScoreChange[parts.ScoreFunction]):
    def open(self, block: Block) -> None:
        program = self._program = parsed(self.part.program)
        self._firsts = list(accumulate((2 + 2 * rank for rank in program.ranks), initial=0))
        work, self._count = block.work, block.width // 2
        positions = work.batch, block.query_head, block.thread_rows[0], block.thread_column
        self._values = list(map(Int32, positions))
        self._sides = ("query", "key")[:: -1 if block.transposed else 1]
        self._known: dict[tuple, _Term] = {}
        self._terms: dict[tuple[int, int], _Term] = {}
        for number in program.loads:
            if not program.inputs[number] & {"score", self._sides[1]}:
                self._term(number, 0), self._term(number, 2)
        self._opened = self._known

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        # Each branch of the main loop applies it, and sees no value of another.
        self._scores, self._known, self._terms = scores, dict(self._opened), {}
        return [self._float(self._program.result, index) for index in range(self._count)]

    def chain(self, gradients: Sequence[Value]) -> list[Value]:
        if not self.part.has_derivative:
            return list(gradients)
        return [self._times(self._program.slope, i, g) for i, g in enumerate(gradients)]

    def learn(self, gradients: Sequence[Value]) -> None:
        program = self._program

        @cache
        def total(*indices: int) -> Value:
            return ptx.tree_reduce(operator.add, [gradients[index] for index in indices])

        for number, slope in program.load_slopes.items():
            node, inputs = program.nodes[number], program.inputs[number]
            if not self.part.learned >> node.tensor & 1:
                continue
            groups: dict[_Term, dict[_Term, list[int]]] = {}
            for index in range(self._count):
                by_slope = groups.setdefault(self._address(node, index), {})
                by_slope.setdefault(self._term(slope, index), []).append(index)
            first, target = self.part.tensors[self._firsts[node.tensor] :][:2]
            varies = (bool(inputs & {"score", side}) for side in self._sides)
            by_query, by_key = varies
            for address, by_slope in groups.items():
                terms = [self._times(slope, at[0], total(*at)) for at in by_slope.values()]
                offset, size = self._value(address, Int64) - first, ELEMENT_BYTES[node.dtype]
                offset = offset >> 1 if size == 8 else offset * (4 // size)
                add_gradient(target + offset, terms, by_query, by_key)

    def _times(self, slope: int | None, index: int, gradient: Value) -> Value:
        """Where a score is hidden, its slope may be NaN."""
        known = 0.0 if slope is None else self._program.nodes[slope].constant
        if slope is None or known is not None:
            return gradient * known
        return select(gradient == 0, 0.0, gradient * self._float(slope, index))

    def _once(self, key: tuple, compute: Callable[[], Value]) -> _Term:
        if key not in self._known:
            value = compute()
            self._known[key] = _Term(len(self._values))
            self._values.append(value)
        return self._known[key]

    def _value(self, term: _Term, dtype: type) -> Value:
        base, offset = term
        if base is None:
            return dtype(_CONSTANTS[dtype](offset))
        value = self._values[base]
        if offset:
            moved = self._once(term, lambda: value + self._value(_Term(None, offset), type(value)))
            return self._value(moved, dtype)
        return dtype(value)

    def _float(self, number: int, index: int) -> Value:
        return self._value(self._term(number, index), Float32)

    def _type(self, kind: str, user: int) -> type:
        """In which a node takes an operand of this kind."""
        return _TYPES.get(kind, Int64 if user in self._program.long_nodes else Int32)

    def _term(self, number: int, index: int) -> _Term:
        """A node for one of the thread's scores."""
        inputs = self._program.inputs[number]
        if "score" not in inputs:  # bit 1 of the index is the row, and the others are the column
            index &= 2 * (self._sides[0] in inputs) | ~2 * (self._sides[1] in inputs)
        if (number, index) not in self._terms:
            self._terms[number, index] = self._evaluated(number, index)
        return self._terms[number, index]

    def _evaluated(self, number: int, index: int) -> _Term:
        nodes, (row, column) = self._program.nodes, self._sides
        node, is_exact = nodes[number], number in self._program.exact_nodes
        positions = {
            "batch": _Term(0),
            "head": _Term(1),
            row: _Term(2, 8 * row_of(index)),
            column: _Term(3, column_of(index)),
        }
        if node.operation in positions:
            return positions[node.operation]
        if node.constant is not None:
            return _Term(None, node.constant)
        if node.operation == CLOSED_BOUNDS:
            return self._once((number,), lambda: self.part.closed_bounds != 0)
        if node.operation == "score":
            return self._product(*self._factors(node, index))
        if node.operation == "load":
            return self._loaded(number, self._address(node, index))
        if node.kind == "float" and node.operation in ("add", "sub") and not is_exact:
            for side in sorted((0, 1), key=lambda i: nodes[node.operands[i]].operation != "score"):
                if factors := self._factors(nodes[node.operands[side]], index):
                    other = self._term(node.operands[1 - side], index)
                    return self._fused(number, side, factors, other)
        terms = [self._term(operand, index) for operand in node.operands]
        if node.kind == "int" and node.operation in ("add", "sub"):
            return self._sum(number, *terms)
        is_by_number = (node.kind, node.operation) == ("float", "div") and terms[1].base is None
        if is_by_number and not is_exact and 2.0**-126 <= abs(terms[1].offset) <= 2.0**126:
            return self._product(terms[0], _Term(None, 1 / terms[1].offset))
        return self._apply(number, *terms)

    def _apply(self, number: int, *terms: _Term) -> _Term:
        program, node = self._program, self._program.nodes[number]
        kinds = [program.nodes[operand].kind for operand in node.operands]

        def compute() -> Value:
            values = map(self._value, terms, (self._type(kind, number) for kind in kinds))
            if node.operation == "where":
                return select(*values)
            if node.operation == "narrow":
                return narrowed(next(values), node.dtype)
            if (node.kind, node.operation) == ("int", "abs") and not program.is_short(number):
                return wrapping_abs(next(values))
            return operation_of(kinds[0], node.operation, number in program.exact_nodes)(*values)

        return self._once((number, *terms), compute)

    def _product(self, *terms: _Term) -> _Term:
        factors = (self._value(term, Float32) for term in terms)
        return self._once(("product", *terms), lambda: ptx.rounded_mul(*factors))

    def _factors(self, node: Node, index: int) -> list[_Term]:
        """Of a product. Every kernel must get the same bits, so none is left to the compiler."""
        if node.operation == "score":
            raw = self._once(("score", index), lambda: self._scores[index])
            return [raw, self._once(("scale",), lambda: self.scale)]
        return [self._term(i, index) for i in node.operands] if node.operation == "mul" else []

    def _fused(self, number: int, side: int, factors: list[_Term], other: _Term) -> _Term:
        subtracts = self._program.nodes[number].operation == "sub"

        def compute() -> Value:
            a, b, c = (self._value(term, Float32) for term in (*factors, other))
            return ptx.fma(-a if subtracts and side else a, b, -c if subtracts and not side else c)

        return self._once((number, *factors, other), compute)

    def _sum(self, number: int, *terms: _Term) -> _Term:
        dtype, adds = self._type("int", number), self._program.nodes[number].operation == "add"
        a, b = (self._converted(term, dtype) for term in terms)
        offset = _CONSTANTS[dtype](a.offset + (b.offset if adds else -b.offset))
        if b.base is None:
            return _Term(a.base, offset)
        return _Term(self._apply(number, _Term(a.base), _Term(b.base)).base, offset)

    def _converted(self, term: _Term, dtype: type) -> _Term:
        """With a base of that type. A base of 32 bits may have overflowed, unless a position."""
        if term.base is None or isinstance(self._values[term.base], dtype):
            return term
        offset = term.offset if dtype is Int32 or term.base < len(POSITIONS) else 0
        source = _Term(term.base, term.offset - offset)
        return _Term(self._once((dtype, source), lambda: self._value(source, dtype)).base, offset)

    def _address(self, node: Node, index: int) -> _Term:
        table, rank = self.part.tensors[self._firsts[node.tensor] :], len(node.operands)

        def step(address: _Term, position: _Term, dim: int) -> _Term:
            def compute() -> Value:
                dtype = Int32 if self._program.is_short(node.operands[dim]) else Int64
                inside = Int32(index_into(self._value(position, dtype), dtype(table[2 + 2 * dim])))
                first, size = self._value(address, Int64), ELEMENT_BYTES[node.dtype]
                if dim == rank - 1:
                    return ptx.compute("mad.wide.u32", Int64, inside, size, first)
                return ptx.advanced(first, (inside, table[3 + 2 * dim]))

            return self._once(("step", address, position, dim), compute)

        address = self._once(("tensor", node.tensor), lambda: table[0])
        # What varies least comes first, so that more of the sum is shared.
        varying = [self._program.inputs[operand] & {"score", *self._sides} for operand in node[2]]
        for dim in sorted(range(rank), key=lambda dim: len(varying[dim])):
            address = step(address, self._term(node.operands[dim], index), dim)
        return address

    def _loaded(self, number: int, address: _Term) -> _Term:
        node, is_fixed = self._program.nodes[number], not self._program.inputs[number]

        def compute() -> Value:
            value = load_element(self._value(address, Int64), node.dtype, is_fixed)
            return value != 0 if node.kind == "bool" else value

        return self._once(("load", address), compute)
