"""A user's score function, traced into the kernel.

Each node is computed once for each distinct set of operands. So what depends on the query alone is
computed twice a block, and what depends on the key once a column. Integers are kept as a base plus
a known offset, which makes `query - key` the same for scores on one diagonal.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ....specs.attention import parts
from ....specs.attention.programs import KINDS, Node, parsed
from ...common import ptx
from ...common.dsl import Boolean, Float32, Int32, Int64, Value, select
from ...common.wgmma import column_of, row_of
from ..operations import ELEMENT_BYTES, OPERATIONS, index_into, load_element
from ..work import Block
from .learning import add_gradient
from .score_change import ScoreChange


class _Term(NamedTuple):
    """A traced value, by its place in a list, plus a number. A constant has only the number."""

    base: int | None
    offset: int | float = 0


class ScoreFunction(ScoreChange[parts.ScoreFunction]):
    def open(self, block: Block) -> None:
        program = self._program = parsed(self.part.program)
        self._firsts = list(accumulate((2 + 2 * rank for rank in program.ranks), initial=0))
        work, self._count = block.work, block.width // 2
        self._int = Int64 if program.has_long_inputs else Int32
        positions = work.batch, block.query_head, block.thread_rows[0], block.thread_column
        self._values = list(map(self._int, positions))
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
        for number, slope in program.load_slopes.items():
            node, inputs = program.nodes[number], program.inputs[number]
            if slope is None or not self.part.learned >> node.tensor & 1:
                continue
            by_address: dict[_Term, list[Value]] = {}
            for index, gradient in enumerate(gradients):
                terms = by_address.setdefault(self._address(node, index), [])
                terms.append(self._times(slope, index, gradient))
            first, target = self.part.tensors[self._firsts[node.tensor] :][:2]
            varies = (bool(inputs & {"score", side}) for side in self._sides)
            by_query, by_key = varies
            for address, terms in by_address.items():
                offset = (self._value(address, "int") - first) * (4 // ELEMENT_BYTES[node.dtype])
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

    def _value(self, term: _Term, kind: str) -> Value:
        base, offset = term
        if base is None:
            return {"bool": Boolean, "int": self._int, "float": Float32}[kind](KINDS[kind](offset))
        if offset:
            return self._value(self._once(term, lambda: self._values[base] + offset), kind)
        return self._values[base]

    def _float(self, number: int, index: int) -> Value:
        return self._value(self._term(number, index), "float")

    def _term(self, number: int, index: int) -> _Term:
        """A node for one of the thread's scores."""
        if (number, index) not in self._terms:
            self._terms[number, index] = self._evaluated(self._program.nodes[number], index)
        return self._terms[number, index]

    def _evaluated(self, node: Node, index: int) -> _Term:
        nodes, (row, column) = self._program.nodes, self._sides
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
        if node.operation == "score":
            return self._apply("mul", "float", *self._factors(node, index))
        if node.operation == "load":
            return self._loaded(node, self._address(node, index))
        if node.kind == "float" and node.operation in ("add", "sub"):
            for side in sorted((0, 1), key=lambda i: nodes[node.operands[i]].operation != "score"):
                if factors := self._factors(nodes[node.operands[side]], index):
                    other = self._term(node.operands[1 - side], index)
                    return self._fused(node.operation == "sub", side, factors, other)
        terms = [self._term(operand, index) for operand in node.operands]
        if node.kind == "int" and node.operation in ("add", "sub"):
            return self._sum(node.operation, *terms)
        if node.operation == "div":
            return self._apply("mul", "float", terms[0], self._reciprocal(terms[1]))
        return self._apply(node.operation, nodes[node.operands[-1]].kind, *terms)

    def _apply(self, operation: str, kind: str, *terms: _Term) -> _Term:
        def compute() -> Value:
            if operation == "where":
                return select(*map(self._value, terms, ("bool", kind, kind)))
            function = self._int if operation == "to_int" else OPERATIONS[kind][operation]
            return function(*(self._value(term, kind) for term in terms))

        return self._once((operation, kind, *terms), compute)

    def _factors(self, node: Node, index: int) -> list[_Term]:
        """Of a product. Every kernel must get the same bits, so none is left to the compiler."""
        if node.operation == "score":
            raw = self._once(("score", index), lambda: self._scores[index])
            return [raw, self._once(("scale",), lambda: self.scale)]
        return [self._term(i, index) for i in node.operands] if node.operation == "mul" else []

    def _fused(self, subtracts: bool, side: int, factors: list[_Term], other: _Term) -> _Term:
        def compute() -> Value:
            a, b, c = (self._value(term, "float") for term in (*factors, other))
            return ptx.fma(-a if subtracts and side else a, b, -c if subtracts and not side else c)

        return self._once(("fma", subtracts, side, *factors, other), compute)

    def _sum(self, operation: str, a: _Term, b: _Term) -> _Term:
        offset = a.offset + (b.offset if operation == "add" else -b.offset)
        if abs(offset) >= 2**31:
            return self._apply(operation, "int", a, b)
        if b.base is None:
            return _Term(a.base, offset)
        return _Term(self._apply(operation, "int", _Term(a.base), _Term(b.base)).base, offset)

    def _reciprocal(self, term: _Term) -> _Term:
        if term.base is None and term.offset:
            return _Term(None, 1 / term.offset)
        return self._once(("rcp", term), lambda: ptx.reciprocal(self._value(term, "float")))

    def _address(self, node: Node, index: int) -> _Term:
        table, rank = self.part.tensors[self._firsts[node.tensor] :], len(node.operands)

        def step(address: _Term, position: _Term, dim: int) -> _Term:
            def compute() -> Value:
                extent = self._int(table[2 + 2 * dim])
                inside = Int32(index_into(self._value(position, "int"), extent))
                first, size = self._value(address, "int"), ELEMENT_BYTES[node.dtype]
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

    def _loaded(self, node: Node, address: _Term) -> _Term:
        def compute() -> Value:
            value = load_element(self._value(address, "int"), node.dtype)
            return {"bool": lambda x: x != 0, "int": self._int, "float": Float32}[node.kind](value)

        return self._once(("load", address), compute)
