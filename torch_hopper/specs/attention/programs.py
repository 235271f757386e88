"""Score functions and mask functions as data: straight-line programs on scalars.

Their text is nodes between semicolons, of which the last is the result. A node is its kind, its
operation with perhaps `=detail`, and the numbers of its operands. This is `score * 0.5`:

    float score; float constant=0.5; float mul 0 1

Floats have 32 bits, and integers 32 or 64. `load=2.bfloat16` reads the third tensor, with an index
for each dimension. A negative one counts from the end, and one that is still outside is clamped.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

MAX_TENSORS = 8
POSITIONS = ("batch", "head", "query", "key")
KINDS = {"bool": bool, "int": int, "float": float}
LOAD_KINDS = {
    "bool": "bool",
    **dict.fromkeys(("int32", "int64"), "int"),
    **dict.fromkeys(("bfloat16", "float16", "float32", "float64"), "float"),
}
COMPARISONS = ("lt", "le", "eq")
BITWISE = ("and", "or", "xor")
APPROXIMATE = ("exp2", "log2", "tanh", "rsqrt", "sin", "cos")
"""The hardware does not round these as PyTorch does."""
_ARITHMETIC = ("add", "sub", "mul", "min", "max")
_SIGNATURES = {
    ("score", "float", ()),
    *((name, "int", ()) for name in POSITIONS),
    *(("constant", kind, ()) for kind in KINDS),
    *((name, kind, (kind, kind)) for name in _ARITHMETIC for kind in ("int", "float")),
    *((name, "bool", (kind, kind)) for name in COMPARISONS for kind in ("int", "float")),
    *((name, kind, (kind, kind)) for name in BITWISE for kind in ("bool", "int")),
    *((name, "int", ("int", "int")) for name in ("floordiv", "shl", "shr")),
    *((name, "float", ("float",)) for name in APPROXIMATE),
    *(("abs", kind, (kind,)) for kind in ("int", "float")),
    *(("where", kind, ("bool", kind, kind)) for kind in KINDS),
    ("div", "float", ("float", "float")),
    ("to_float", "float", ("int",)),
    ("to_int", "int", ("float",)),
}


class Node(NamedTuple):
    kind: str
    operation: str
    operands: tuple[int, ...] = ()
    detail: str = ""

    @property
    def constant(self) -> int | float | None:
        if self.operation != "constant":
            return None
        return float(self.detail) if self.kind == "float" else int(self.detail)

    @property
    def tensor(self) -> int:
        return int(self.detail.partition(".")[0])

    @property
    def dtype(self) -> str:
        """Of the tensor that it loads."""
        return self.detail.partition(".")[2]


class Program:
    """A graph in which no node is there twice. Derivatives are nodes beside the `result`."""

    def __init__(self, text: str) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[frozenset[str]] = []
        """For each node, on which of the score and the positions it depends."""
        self._numbers: dict[Node, int] = {}
        renumbered: list[int] = []
        for line in text.split(";"):
            node = self._parsed(line, renumbered)
            renumbered.append(self.add(node.kind, node.operation, *node.operands, detail=node[3]))
        self.set_result(renumbered[-1])

    def set_result(self, number: int) -> None:
        self.result = number
        self.used = list(self._reached(self.result, set()))
        """All that the result needs, each after its operands."""
        self.loads = [i for i in self.used if self.nodes[i].operation == "load"]
        self.slope = self.derivative(self.add("float", "score"))
        """Of the result by the score."""
        self.load_slopes = {i: self.derivative(i) for i in self.loads}

    def _parsed(self, line: str, numbers: list[int]) -> Node:
        kind, name, *places = line.split()
        operation, _, detail = name.partition("=")
        if not all(0 <= int(place) < len(numbers) for place in places):
            raise ValueError(f"the operands of {line.strip()!r} must come before it")
        node = Node(kind, operation, tuple(numbers[int(place)] for place in places), detail)
        kinds = tuple(self.nodes[operand].kind for operand in node.operands)
        is_load = operation == "load" and LOAD_KINDS.get(node.dtype) == kind
        if is_load and set(kinds) <= {"int"} and 0 <= node.tensor < MAX_TENSORS:
            return node
        if (operation, kind, kinds) not in _SIGNATURES:
            raise ValueError(f"{line.strip()!r} is no operation of a program")
        return node

    def _reached(self, number: int, seen: set[int]) -> Iterator[int]:
        if number not in seen:
            seen.add(number)
            for operand in self.nodes[number].operands:
                yield from self._reached(operand, seen)
            yield number

    @property
    def ranks(self) -> list[int]:
        """Of the tensors, up to the last that it reads."""
        known = {self.nodes[i].tensor: len(self.nodes[i].operands) for i in self.loads}
        return [known.get(tensor, 0) for tensor in range(max(known, default=-1) + 1)]

    @property
    def has_long_inputs(self) -> bool:
        """Whether a tensor or a constant needs 64 bits."""
        integers = [self.nodes[number] for number in self.used if self.nodes[number].kind == "int"]
        return any(node.dtype == "int64" or abs(node.constant or 0) >= 2**30 for node in integers)

    def constant(self, value: float, kind: str = "float") -> int:
        return self.add(
            kind, "constant", detail=repr(float(value) if kind == "float" else int(value))
        )

    def add(self, kind: str, operation: str, *operands: int, detail: str = "") -> int:
        node = Node(kind, operation, operands, detail)
        if (simpler := self._simplified(node)) is not None:
            return simpler
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            own = frozenset({operation} & {"score", *POSITIONS})
            self.inputs.append(own.union(*(self.inputs[operand] for operand in operands)))
        return self._numbers[node]

    def _simplified(self, node: Node) -> int | None:
        kind, operation, operands, _ = node
        known = [self.nodes[operand].constant for operand in operands]
        if operation == "where" and (known[0] is not None or operands[1] == operands[2]):
            return operands[1 if known[0] else 2]
        neutral = {"add": 0, "mul": 1, "or": 0, "and": 1 if kind == "bool" else -1}.get(operation)
        if neutral is not None and neutral in known:
            return operands[1 - known.index(neutral)]
        if operation == "sub" and known[1] == 0:
            return operands[0]
        if operation == "floordiv" and (divisor := known[1]) and math.frexp(divisor)[0] == 0.5:
            return self.add(kind, "shr", operands[0], self.constant(math.log2(divisor), "int"))
        return None

    def derivative(self, source: int) -> int | None:
        """Of the result by a node, or None where that is 0."""
        slopes = {source: self.constant(1)} if self.nodes[source].kind == "float" else {}
        for number in self.used:
            node = self.nodes[number]
            given = [slopes.get(operand) for operand in node.operands]
            if node.kind == "float" and any(slope is not None for slope in given):
                slopes[number] = self._chained(number, given)
        return slopes.get(self.result)

    def _chained(self, number: int, slopes: list[int | None]) -> int:
        """A node's derivative, from those of its operands."""
        _, operation, operands, _ = self.nodes[number]
        x, y, zero = operands[0], operands[-1], self.constant(0)

        def apply(name: str, *of: int | float) -> int:
            numbers = (self.constant(i) if isinstance(i, float) else i for i in of)
            return self.add("bool" if name in COMPARISONS else "float", name, *numbers)

        def by_order(low: int, high: int, below: float, equal: float, above: float) -> int:
            rest = apply("where", apply("eq", low, high), equal, above)
            return apply("where", apply("lt", low, high), below, rest)

        if operation == "where":
            return apply("where", x, *(zero if slope is None else slope for slope in slopes[1:]))
        factors = {
            "add": lambda: (1.0, 1.0),
            "sub": lambda: (1.0, -1.0),
            "mul": lambda: (y, x),
            "div": lambda: (apply("div", 1.0, y), apply("div", apply("mul", number, -1.0), y)),
            "min": lambda: (by_order(x, y, 1.0, 0.5, 0.0), by_order(x, y, 0.0, 0.5, 1.0)),
            "max": lambda: (by_order(x, y, 0.0, 0.5, 1.0), by_order(x, y, 1.0, 0.5, 0.0)),
            "abs": lambda: (by_order(x, zero, -1.0, 0.0, 1.0),),
            "exp2": lambda: (apply("mul", number, math.log(2)),),
            "log2": lambda: (apply("div", 1 / math.log(2), x),),
            "tanh": lambda: (apply("sub", 1.0, apply("mul", number, number)),),
            "rsqrt": lambda: (apply("div", apply("mul", number, -0.5), x),),
            "sin": lambda: (apply("cos", x),),
            "cos": lambda: (apply("mul", apply("sin", x), -1.0),),
        }[operation]()
        total = zero
        for slope, factor in zip(slopes, factors, strict=True):
            total = total if slope is None else apply("add", total, apply("mul", slope, factor))
        return total

    @property
    def only_adds(self) -> bool:
        """Whether the result is the score plus something that does not depend on it."""
        uses = (self.nodes[i] for i in self.used if "score" in self.inputs[i])
        is_smooth = all(node.kind == "float" for node in uses)
        return is_smooth and self.slope is not None and self.nodes[self.slope].constant == 1


@lru_cache(maxsize=256)
def parsed(text: str) -> Program:
    """It is shared, so nothing may be added to it."""
    return Program(text)


@lru_cache(maxsize=256)
def compacted(text: str) -> tuple[str, tuple[int, ...]]:
    """Without the nodes and the tensors that the result does not need, and which tensors remain."""
    program = Program(text)
    tensors = tuple(dict.fromkeys(program.nodes[number].tensor for number in program.loads))

    def line(node: Node) -> str:
        is_load = node.operation == "load"
        detail = f"{tensors.index(node.tensor)}.{node.dtype}" if is_load else node.detail
        name = f"{node.operation}={detail}" if detail else node.operation
        return " ".join([node.kind, name, *(str(program.used.index(i)) for i in node.operands)])

    return "; ".join(line(program.nodes[number]) for number in program.used), tensors
