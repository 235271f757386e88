"""Differentiates a program in reverse mode, by PyTorch's formulas.

So ties share a gradient as they do there, and a gradient that is dropped takes an infinite factor
with it: `sqrt(relu(x))` has the slope 0 below 0.
"""

import math

from .nodes import COMPARISONS, FLOATS, Graph

CLOSED_BOUNDS = "closed_bounds"
"""A flag that a launch gives: whether a value on a clamp's bound gets the whole gradient."""


def slopes_of(graph: Graph, result: int) -> dict[int, int]:
    """For each node whose slope is not always 0, the node of the result's derivative by it."""
    kind = graph.nodes[result].kind
    slopes = {result: graph.constant(1, kind)} if kind in FLOATS else {}
    for number in reversed(graph.needed_by(result)):
        if number not in slopes:
            continue
        rules = _Rules(graph, number, slopes[number])
        for operand, share in zip(graph.nodes[number].operands, rules.shares(), strict=False):
            if share is not None and graph.nodes[operand].kind in FLOATS:
                slopes[operand] = (
                    _sum(graph, slopes[operand], share) if operand in slopes else share
                )
    return slopes


def _sum(graph: Graph, a: int, b: int) -> int:
    """Both sides of one choice join, so that `where(c, score + x, score)` has the slope 1."""
    first, second = graph.nodes[a], graph.nodes[b]
    kind, zero = first.kind, graph.constant(0, first.kind)
    if zero in (a, b):
        return a if b == zero else b
    if first.operation == second.operation == "where" and first.operands[0] == second.operands[0]:
        sides = (_sum(graph, first.operands[i], second.operands[i]) for i in (1, 2))
        return graph.add(kind, "where", first.operands[0], *sides)
    return graph.add(kind, "add", a, b)


class _Rules:
    """Of one node. An `int` here is a node's number, and a `float` a constant."""

    def __init__(self, graph: Graph, number: int, slope: int) -> None:
        self._graph, self._number, self._slope = graph, number, slope
        self._node = graph.nodes[number]

    def _apply(self, name: str, *of: int | float) -> int:
        kind = self._node.kind
        numbers = (self._graph.constant(x, kind) if isinstance(x, float) else x for x in of)
        return self._graph.add("bool" if name in (*COMPARISONS, "and") else kind, name, *numbers)

    def _times(self, *factors: int | float) -> int:
        product = self._slope
        for factor in factors:
            product = self._apply("mul", product, factor)
        return product

    def _if_larger(self, a: int, b: int, share_of_tie: int | float) -> int:
        tied = self._apply("where", self._apply("eq", a, b), self._times(share_of_tie), self._slope)
        return self._apply("where", self._apply("lt", a, b), 0.0, tied)

    def _of_clamp(self, x: int, bound: int) -> tuple[int, int]:
        """Where bounds are open, a tensor takes half of a tie, and a number all."""
        graph, is_lower = self._graph, self._node.operation == "clamp_min"
        is_closed = graph.add("bool", CLOSED_BOUNDS)
        if_open = 0.5 if self._node.detail == "tensor" else 0.0
        high, low = (x, bound) if is_lower else (bound, x)
        return (
            self._if_larger(high, low, self._apply("where", is_closed, 1.0, if_open)),
            self._if_larger(low, high, self._apply("where", is_closed, 0.0, 0.5)),
        )

    def _of_power(self, x: int, y: int) -> tuple[int, int]:
        apply = self._apply
        by_base = self._times(apply("mul", y, apply("pow", x, apply("sub", y, 1.0))))
        is_flat = apply("and", apply("eq", x, 0.0), apply("le", 0.0, y))
        by_exponent = apply("where", is_flat, 0.0, apply("mul", self._number, apply("log", x)))
        return apply("where", apply("eq", y, 0.0), 0.0, by_base), self._times(by_exponent)

    def shares(self) -> tuple[int | None, ...]:
        """What it adds to the slopes of its first operands."""
        apply, times, slope, result = self._apply, self._times, self._slope, self._number
        x, y, *_ = *self._node.operands, -1, -1
        match self._node.operation:
            case "where":
                return None, apply("where", x, slope, 0.0), apply("where", x, 0.0, slope)
            case "add" | "narrow":
                return slope, slope
            case "to_float" | "to_double" if (kind := self._graph.nodes[x].kind) in FLOATS:
                return (self._graph.add(kind, f"to_{kind}", slope),)
            case "sub":
                return slope, times(-1.0)
            case "mul":
                return times(y), times(x)
            case "div":
                return apply("div", slope, y), times(-1.0, apply("div", result, y))
            case "fmod":
                quotient = apply("round", apply("div", apply("sub", result, x), y))
                return slope, times(quotient)
            case "pow":
                return self._of_power(x, y)
            case "max":
                return self._if_larger(x, y, 0.5), self._if_larger(y, x, 0.5)
            case "min":
                return self._if_larger(y, x, 0.5), self._if_larger(x, y, 0.5)
            case "clamp_min" | "clamp_max":
                return self._of_clamp(x, y)
            case "abs":
                unless_negative = apply("where", apply("lt", 0.0, x), 1.0, 0.0)
                return (times(apply("where", apply("lt", x, 0.0), -1.0, unless_negative)),)
            case "exp":
                return (times(result),)
            case "exp2":
                return (times(result, math.log(2)),)
            case "expm1":
                return (times(apply("add", result, 1.0)),)
            case "log":
                return (apply("div", slope, x),)
            case "log2" | "log10" as name:
                return (apply("div", slope, apply("mul", x, math.log(int(name[3:])))),)
            case "log1p":
                return (apply("div", slope, apply("add", x, 1.0)),)
            case "sqrt":
                return (apply("div", slope, apply("mul", result, 2.0)),)
            case "rsqrt":
                return (times(-0.5, apply("mul", apply("mul", result, result), result)),)
            case "tanh":
                return (times(apply("sub", 1.0, apply("mul", result, result))),)
            case "sigmoid":
                return (times(apply("sub", 1.0, result), result),)
            case "sin":
                return (times(apply("cos", x)),)
            case "cos":
                return (times(-1.0, apply("sin", x)),)
        return ()
