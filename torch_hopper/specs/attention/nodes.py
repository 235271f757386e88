"""The operations of score functions and mask functions, and a graph of them.

A `float` has 32 bits. A `double` and an `int` have 64, and `narrow=int8` or `narrow=bfloat16` gives
the value that a cast to that dtype would. `load=2.bfloat16` reads the third tensor, with an index
for each dimension. A negative one counts from the end, and one that is still outside is clamped.
"""

from typing import NamedTuple

from .ranges import INTEGERS, POSITIONS, Range, fits, range_of

MAX_TENSORS = 8
FLOATS = ("float", "double")
LOAD_KINDS = {
    "bool": "bool",
    **dict.fromkeys(("int32", "int64"), "int"),
    **dict.fromkeys(("bfloat16", "float16", "float32"), "float"),
    "float64": "double",
}
COMPARISONS = ("lt", "le", "eq")
BITWISE = ("and", "or", "xor")
FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "rsqrt", "tanh", "sigmoid", "sin", "cos"),
)
CLAMPS = {"clamp_min": "max", "clamp_max": "min"}
"""They differ from those only in their gradient."""
_NUMBERS = ("int", *FLOATS)
_SIGNATURES = {
    *(("score", kind, ()) for kind in FLOATS),
    *((name, "int", ()) for name in POSITIONS),
    *(("constant", kind, ()) for kind in ("bool", *_NUMBERS)),
    *((name, k, (k, k)) for name in ("add", "sub", "mul", "min", "max") for k in _NUMBERS),
    *((name, "bool", (k, k)) for name in COMPARISONS for k in _NUMBERS),
    *((name, k, (k, k)) for name in BITWISE for k in ("bool", "int")),
    *((name, "int", ("int", "int")) for name in ("floordiv", "mod", "shl", "shr")),
    *((name, k, (k, k)) for name in ("div", "fmod", "pow", *CLAMPS) for k in FLOATS),
    *((name, k, (k,)) for name in (*FUNCTIONS, "floor", "round", "detach") for k in FLOATS),
    *(("abs", k, (k,)) for k in _NUMBERS),
    *(("where", k, ("bool", k, k)) for k in ("bool", *_NUMBERS)),
    *((f"to_{k}", k, (source,)) for k in _NUMBERS for source in _NUMBERS if source != k),
    *((f"narrow={dtype}", "int", ("int",)) for dtype in INTEGERS),
    *((f"narrow={dtype}", "float", ("float",)) for dtype in ("bfloat16", "float16")),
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
        return float(self.detail) if self.kind in FLOATS else int(self.detail)

    @property
    def tensor(self) -> int:
        return int(self.detail.partition(".")[0])

    @property
    def dtype(self) -> str:
        """That it loads, or narrows to."""
        return self.detail.rpartition(".")[2]


class Graph:
    """No node is there twice, and each comes after its operands."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[frozenset[str]] = []
        """For each node, on which of the score and the positions it depends."""
        self.ranges: list[Range] = []
        """For each node, bounds on its value if that is an integer."""
        self._numbers: dict[Node, int] = {}

    def is_valid(self, node: Node) -> bool:
        kinds = tuple(self.nodes[operand].kind for operand in node.operands)
        try:
            tensor, _ = node.operation == "load" and node.tensor, node.constant
        except ValueError:
            return False
        if node.operation == "load":
            is_rounded = (node.dtype, node.kind) == ("float64", "float")
            has_kind = is_rounded or LOAD_KINDS.get(node.dtype) == node.kind
            return has_kind and set(kinds) <= {"int"} and 0 <= tensor < MAX_TENSORS
        name = f"narrow={node.detail}" if node.operation == "narrow" else node.operation
        return (name, node.kind, kinds) in _SIGNATURES

    def constant(self, value: float, kind: str) -> int:
        number = float(value) if kind in FLOATS else int(value)
        return self.add(kind, "constant", detail=repr(number))

    def add(self, kind: str, operation: str, *operands: int, detail: str = "") -> int:
        node = Node(kind, operation, operands, detail)
        if (simpler := self._simplified(node)) is not None:
            return simpler
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            itself = frozenset({operation} & {"score", *POSITIONS})
            self.inputs.append(itself.union(*(self.inputs[operand] for operand in operands)))
            self.ranges.append(
                range_of(kind, operation, detail, [self.ranges[i] for i in operands])
            )
        return self._numbers[node]

    def _simplified(self, node: Node) -> int | None:
        """Only what changes no bit: adding 0.0 would turn -0.0 into 0.0."""
        kind, operation, operands, detail = node
        known = [self.nodes[operand].constant for operand in operands]
        if operation == "where" and (known[0] is not None or operands[1] == operands[2]):
            return operands[1 if known[0] else 2]
        neutrals = {"add": 0, "or": 0, "and": 1 if kind == "bool" else -1}
        neutral = 1 if operation == "mul" else None if kind in FLOATS else neutrals.get(operation)
        if neutral is not None and neutral in known:
            return operands[1 - known.index(neutral)]
        if kind != "int":
            return None
        if operation in ("sub", "shl", "shr") and known[1] == 0:
            return operands[0]
        if operation == "narrow" and fits(self.ranges[operands[0]], detail):
            return operands[0]
        divisor = int(known[1] or 0) if operation in ("floordiv", "mod") else 0
        if divisor > 0 and divisor.bit_count() == 1:
            name, value = (
                ("and", divisor - 1) if operation == "mod" else ("shr", divisor.bit_length() - 1)
            )
            return self.add(kind, name, operands[0], self.constant(value, kind))
        return None

    def needed_by(self, *results: int) -> list[int]:
        """Them and all that they depend on, each after its operands."""
        order: dict[int, None] = {}
        pending = list(results[::-1])
        while pending:
            missing = [i for i in self.nodes[pending[-1]].operands if i not in order]
            if missing:
                pending.append(missing[0])
            else:
                order[pending.pop()] = None
        return list(order)

    def text_of(self, result: int) -> tuple[str, tuple[int, ...]]:
        """Of the nodes and the tensors that it needs, and which tensors those are."""
        places = {number: place for place, number in enumerate(self.needed_by(result))}
        nodes = [self.nodes[number] for number in places]
        tensors = tuple(dict.fromkeys(node.tensor for node in nodes if node.operation == "load"))

        def line(node: Node) -> str:
            is_load = node.operation == "load"
            detail = f"{tensors.index(node.tensor)}.{node.dtype}" if is_load else node.detail
            name = f"{node.operation}={detail}" if detail else node.operation
            return " ".join([node.kind, name, *(str(places[i]) for i in node.operands)])

        return "; ".join(map(line, nodes)), tensors
