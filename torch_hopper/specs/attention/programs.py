"""Score functions and mask functions as data: straight-line programs on scalars.

Their text is the nodes of `nodes.py` between semicolons, of which the last is the result. A node is
its kind, its operation with perhaps `=detail`, and the numbers of its operands. This is
`score * 0.5`:

    float score; float constant=0.5; float mul 0 1

Kernel lists and exported programs store such texts, so an operation keeps its meaning.
"""

import re
from functools import cached_property, lru_cache

from .derivatives import slopes_of
from .nodes import BITWISE, FLOATS, Graph, Node
from .ranges import fits

_LINE = re.compile(r"(\w+) +(\w+)(?:=(\S+))?((?: +\d+)*)")
_MODULAR = ("add", "sub", "mul", *BITWISE, "where", "narrow", "constant")
"""The low bits of their results depend only on the low bits of their operands."""
_SMOOTH = (
    *("add", "sub", "mul", "div", "abs", "min", "max", "clamp_min", "clamp_max", "where"),
    *("exp", "exp2", "tanh", "sigmoid", "sqrt", "rsqrt", "detach"),
)
"""They have no step, so an error in an operand's last bits is like the operand's rounding."""


class Program(Graph):
    """Derivatives are nodes beside the `result`."""

    def __init__(self, text: str) -> None:
        super().__init__()
        renumbered: list[int] = []
        for line in text.split(";"):
            node = self._parsed(line, renumbered)
            renumbered.append(self.add(node.kind, node.operation, *node.operands, detail=node[3]))
        self.set_result(renumbered[-1])

    def set_result(self, number: int) -> None:
        self.result = number
        self.used = self.needed_by(number)
        self.loads = [i for i in self.used if self.nodes[i].operation == "load"]
        slopes = slopes_of(self, number)
        self.slope = next((slopes[i] for i in slopes if self.nodes[i].operation == "score"), None)
        """Of the result by the score, or None where that is 0."""
        self.load_slopes = {i: slopes[i] for i in self.loads if i in slopes}

    def _parsed(self, line: str, numbers: list[int]) -> Node:
        form = _LINE.fullmatch(line.strip())
        kind, operation, detail, places = form.groups("") if form else ("",) * 4
        if not all(int(place) < len(numbers) for place in places.split()):
            raise ValueError(f"the operands of {line.strip()!r} must come before it")
        node = Node(kind, operation, tuple(numbers[int(place)] for place in places.split()), detail)
        if not self.is_valid(node):
            raise ValueError(f"{line.strip()!r} is no operation of a program")
        return node

    @property
    def ranks(self) -> list[int]:
        """Of the tensors, up to the last that it reads."""
        known = {self.nodes[i].tensor: len(self.nodes[i].operands) for i in self.loads}
        return [known.get(tensor, 0) for tensor in range(max(known, default=-1) + 1)]

    def is_short(self, number: int) -> bool:
        """Whether int32 holds all its values."""
        return fits(self.ranges[number], "int32")

    @cached_property
    def long_nodes(self) -> set[int]:
        """Those that must compute with 64-bit integers. Of any other, the result fits into int32,
        or nothing reads its upper bits."""
        read_whole, found = set[int](), set[int]()
        for number in reversed(self.used):
            node = self.nodes[number]
            if node.kind == "int" and node.operation in _MODULAR:
                if number not in read_whole or self.is_short(number):
                    continue
                found.add(number)
            elif not all(map(self.is_short, (number, *node.operands))):
                found.add(number)
            read_whole.update(node.operands)
        return found

    @cached_property
    def exact_nodes(self) -> set[int]:
        """Those that must round as in PyTorch, as a comparison, a `floor` or the like may turn
        their last bit into a large change. Any other may be fused or approximated."""
        slopes = [slope for slope in (self.slope, *self.load_slopes.values()) if slope is not None]
        nodes = map(self.nodes.__getitem__, self.needed_by(self.result, *slopes))
        steps = (node for node in nodes if node.operation not in _SMOOTH)
        return set(self.needed_by(*(operand for node in steps for operand in node.operands)))

    @property
    def only_adds(self) -> bool:
        """Whether the result is the score plus something that does not depend on it."""
        uses = (self.nodes[i] for i in self.used if "score" in self.inputs[i])
        is_smooth = all(node.kind in FLOATS for node in uses)
        return is_smooth and self.slope is not None and self.nodes[self.slope].constant == 1


@lru_cache(maxsize=256)
def parsed(text: str) -> Program:
    """It is shared, so nothing may be added to it."""
    return Program(text)


def scaled(text: str, factor: float) -> str:
    """The program whose result is that of this one times `factor`."""
    program = Program(text)
    kind = program.nodes[program.result].kind
    product = program.add(kind, "mul", program.result, program.constant(factor, kind))
    return program.text_of(product)[0]
