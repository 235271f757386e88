"""Turns the calls that a block has deferred into a graph, and that into the program that runs.

A call is given as its *key*, which holds no tensor. An argument in it is a plain constant, or a
tuple that starts with its type: `(Pending, index)`, `(Tensor, index, *facts)`, `(list, *items)`.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..autograd.one_node import run_as_one_node
from ..runtime.checks import FLOATS, HALVES
from ..runtime.pending import Pending
from .nodes import ALIASES, Call, Graph, Node, map_nodes, nodes_in
from .reading import read
from .rules import fuse

ITSELF = "its first argument"
"""What a call gives that changes nothing, or works in place."""


class Modes(NamedTuple):
    has_gradients: bool
    autocast: torch.dtype | None


def call_of(key: tuple, tensor: Callable[..., Any]) -> Call:
    """`tensor` takes the parts of a tensor's key, and gives what is to stand in its place."""

    def argument(value: Any) -> Any:
        if type(value) is not tuple:
            return value
        kind, *parts = value
        if kind is Pending or kind is Tensor:
            return tensor(*value)
        return kind(map(argument, parts)) if kind is tuple or kind is list else kind(*parts)

    function, positional, names, named, _ = key
    args = tuple(map(argument, positional))
    return Call(function, args, dict(zip(names, map(argument, named), strict=True)))


class Program:
    """It holds no tensor, so it serves every block that makes the same calls."""

    def __init__(self, graph: "TracedGraph", kept: Collection[int]) -> None:
        # An input that only a dropped call has read must stay out of the backward.
        self._is_read = [node.is_needed for node in graph.inputs]
        self._inputs = list(compress(graph.inputs, self._is_read))
        self._results = {at: graph.results[at].latest() for at in kept}
        order = list(graph.in_order())
        self._has_one_result = len(kept) == 1 and any(node.kind not in ALIASES for node in order)
        last = {source: node for node in order for source in node.sources if not source.is_kept}
        self._steps = [
            (
                node,
                [at for at, result in self._results.items() if result is node],
                [source for source in {*node.sources} if last.get(source) is node],
            )
            for node in order
        ]

    def arguments(self, inputs: list[Tensor]) -> list[Tensor]:
        """Those of the trace's inputs that `run` and `run_as_one` take."""
        return list(compress(inputs, self._is_read))

    def run_as_one(self, inputs: list[Tensor]) -> dict[int, Tensor]:
        """If nothing holds a pending tensor. An unused one of several results would get zeros."""
        if not self._has_one_result:
            return self.run(inputs, _unchanged)
        return dict.fromkeys(self._results, run_as_one_node(_only_result, self, inputs)[0])

    def run(self, inputs: list[Tensor], give: Callable[[int, Tensor, tuple], Tensor]) -> dict:
        """The kept results, by their index.

        Args:
            give: gets each as soon as it exists, with its call's arguments if it may be a view.
                Later calls read the tensor that it returns.
        """
        values = dict(zip(self._inputs, inputs, strict=True))
        for node, indices, done in self._steps:
            function, args, keywords = node.call
            args = map_nodes(values.__getitem__, args)
            keywords = keywords and map_nodes(values.__getitem__, keywords)
            values[node] = function(*args, **keywords)
            for at in indices:
                values[node] = give(at, values[node], args if node.kind in ALIASES else ())
            del args, keywords
            for source in done:
                del values[source]
        return {at: values[node] for at, node in self._results.items()}


def _unchanged(index: int, value: Tensor, args: tuple) -> Tensor:
    return value


def _only_result(program: Program, *inputs: Tensor) -> tuple[Tensor]:
    (result,) = program.run(list(inputs), _unchanged).values()
    return (result,)


class TracedGraph(Graph):
    def __init__(self, device: torch.device, modes: Modes) -> None:
        super().__init__()
        self.device, self.modes = device, modes
        self.gemm_dtypes = HALVES if device.type == "cuda" else FLOATS
        self.inputs: list[Node] = []
        self.results: list[Node] = []
        """One for each pending tensor."""
        self.taken = 0
        """How many calls it holds."""
        self._held: Collection[int] = ()

    def blank(self, shape: Any) -> Tensor:
        return torch.empty(shape, device="meta")

    def result_dtype(self, call: Call) -> torch.dtype:
        """PyTorch is asked, on tensors without rows."""
        first = next(x for x in (*call.args, *call.keywords.values()) if type(x) is Node)

        def empty(node: Node) -> Tensor:
            shape = (0, *node.shape) if node is first else node.shape
            return torch.empty(shape, dtype=node.dtype, device=self.device)

        args, keywords = map_nodes(empty, call[1:])
        return call.function(*args, **keywords).dtype

    def product_dtype(self, *factors: Node) -> torch.dtype | None:
        dtypes = {factor.dtype for factor in factors}
        if not dtypes <= {*FLOATS}:
            return None
        return self.modes.autocast or (dtypes.pop() if len(dtypes) == 1 else None)

    def is_held(self, node: Node) -> bool:
        return any(self.results[at].latest() is node for at in self._held)

    def _node(self, kind: type, index: int, *facts: Any) -> Node:
        if kind is Pending:
            return self.results[index].latest()
        if index == len(self.inputs):
            shape, dtype, *flags = facts
            self.inputs.append(node := Node("input", (), None, [], shape, dtype))
            node.requires_grad, node.is_contiguous, node.is_channels_last = flags
        return self.inputs[index]

    def take(self, key: tuple) -> Any:
        """What the call's reader gives. Its new nodes join `results`."""
        known, self._held = len(self.inputs), key[-1]
        call = call_of(key, self._node)
        result = read(self, call, sources := nodes_in(call[1:]))
        self.taken += result is not None
        if result is None:
            del self.inputs[known:]
        elif sources and result is sources[0].latest():
            return ITSELF
        else:
            self.results += filter(None, result if type(result) is tuple else [result])
        return result

    def program(self, kept: Collection[int], written: Sequence[tuple]) -> Program:
        """No rule will have a backward read what is `written` next."""
        for at in kept:
            self.results[at].latest().is_kept = True
        pending = [self._node(*key) for key in written]
        while pending:
            (node := pending.pop()).is_written = True
            aliases = [user for user in node.users if user.kind in ALIASES]
            aliases += node.operands[:1] if node.kind in ALIASES else ()
            pending += [alias for alias in aliases if not alias.is_written]
        fuse(self)
        return Program(self, kept)
