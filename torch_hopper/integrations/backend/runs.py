"""Gives each run of calls without side effects to the rules of `graphs`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._torch_internals import on_fakes, tree_leaves
from ...blocks.images import has_channels_last
from ...graphs.nodes import Call, Graph, Node, map_nodes, nodes_in
from ...graphs.reading import is_known, read
from ...graphs.rules import fuse
from ...graphs.views import unguarded
from ...runtime.checks import HALVES
from .effects import has_effect, is_written_after
from .graph import arguments, constant, erase_unused, hint, is_call, is_ours, is_size, may_redraw

_EXAMPLE = "example_value"


class _Run(Graph):
    gemm_dtypes, takes_lone_calls = HALVES, False  # Inductor joins those with their neighbours

    joins_dropout = True

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like, self.device = like, like.device
        self.results: dict[fx.Node, Any] = {}
        """Of its calls: a node, or a tuple of them."""
        self._inputs: dict[fx.Node, Node] = {}
        self._current: Any = None

    def blank(self, shape: Any) -> Tensor:
        return torch.empty(shape, device=self.device)

    def hint(self, size: Any) -> int:
        return hint(size)

    def result_dtype(self, *_: Any) -> torch.dtype:
        return tree_leaves(self._current.meta[_EXAMPLE])[0].dtype

    product_dtype = result_dtype

    def is_held(self, node: Node) -> bool:
        names = (name for name, result in self.results.items() if result is node)
        users = (user for name in names for user in name.users if not is_size(user))
        return node.successor is None and any(user > self._current for user in users)

    def _result(self, name: fx.Node) -> Any:
        if name in self.results:
            return map_nodes(Node.latest, self.results[name])
        if name not in self._inputs:
            value = name.meta.get(_EXAMPLE)
            node = self._inputs[name] = Node("input", (), None, [], None, None)
            node.value = name
            _describe(node, value)
            if node.shape is None:
                node.base, node.layout = node, value
        return self._inputs[name]

    def _argument(self, name: fx.Node) -> Any:
        is_float = isinstance(name.meta.get(_EXAMPLE), torch.SymFloat)
        return constant(name) if is_float and constant(name) is not name else self._result(name)

    def take(self, name: fx.Node) -> bool:
        """Unless it has a side effect that the graph cannot express."""
        self._current, value = name, name.meta.get(_EXAMPLE)
        args, keywords = map_nodes(
            lambda x: x, fx.map_arg((name.args, name.kwargs), self._argument)
        )
        if is_call(name, operator.getitem) and type(args[0]) is tuple:
            self.results[name] = args[0][args[1]]
            return True
        call, known = Call(name.target, args, dict(keywords)), len(self.nodes)
        result, sources = None, nodes_in(call[1:])
        if is_known(name.target) and not _drops_at_random(name):
            with on_fakes(self.like):
                result = read(self, call, sources)
        if result is None and has_effect(name):
            return False
        if result is None:
            result = self.add("other", (), call, None, None, sources)
        if type(result) is Node and result in self.nodes[known:]:
            _describe(result, value)
        for node in self.nodes[known:]:
            node.origin = name
        self.results[name] = result
        return True

    def finish(self, end: fx.Node) -> None:
        """It ends before that node."""
        if not any(node.dtype in HALVES for node in self.nodes):
            return
        users = {
            name: [user for user in name.users if user not in self.results and not is_size(user)]
            for name in self.results
        }
        for name in (*self.results, *self._inputs):
            is_written = is_written_after(name, end.prev)
            for node in nodes_in(self._result(name)):
                node.is_kept |= bool(users.get(name))
                node.is_written |= is_written
        with on_fakes(self.like):
            fuse(self)
        if not self.is_changed:
            return
        with end.graph.inserting_before(end):
            for node in self.in_order():
                node.value = _written(end.graph, node)
        for name, outside in users.items():
            new = map_nodes(lambda node: node.value, self._result(name))
            if outside and isinstance(new, fx.Node):
                new.meta.setdefault(_EXAMPLE, name.meta[_EXAMPLE])
            for user in outside:
                given = user.args, user.kwargs
                user.args, user.kwargs = fx.map_arg(given, lambda x: new if x is name else x)  # noqa: B023
        erase_unused(list(self.results))


def _describe(node: Node, value: Any) -> None:
    if isinstance(value, Tensor):
        node.shape = torch.Size(unguarded(value.shape))
        node.dtype, node.requires_grad = value.dtype, value.requires_grad
        node.is_contiguous = value.is_contiguous()
        node.is_channels_last = has_channels_last(value)


def _drops_at_random(name: fx.Node) -> bool:
    if not is_call(name, F.scaled_dot_product_attention):
        return False
    rate = arguments(name, "query key value attn_mask dropout_p", dropout_p=0.0)["dropout_p"]
    return constant(rate) != 0 and may_redraw(name)


def _written(graph: fx.Graph, node: Node) -> fx.Node:
    function, *given = node.call
    if type(function) is str or (node.origin is not None and function is node.origin.target):
        args, keywords = map_nodes(lambda source: source.value, given)
        kind = "call_method" if type(function) is str else "call_function"
        written = graph.create_node(kind, function, args, keywords)
    else:
        sources = nodes_in(given)
        written = graph.call_function(_flat(function, given), tuple(x.value for x in sources))
    if node.origin is not None:
        written.meta = {key: x for key, x in node.origin.meta.items() if key != _EXAMPLE}
    return written


def _flat(function: Callable, given: Any) -> Callable:
    """A graph's source cannot spell named tuples within each other."""
    blank = Node("input", (), None, [], None, None)
    template = map_nodes(lambda _: blank, given)

    def call(*values: Any) -> Any:
        each = iter(values)
        args, keywords = map_nodes(lambda _: next(each), template)
        return function(*args, **keywords)

    call.__name__ = function.__name__.strip("_")
    return call


def _first_tensor(name: fx.Node) -> Tensor | None:
    """If all that it takes and gives are ours, and on one device."""
    values = tree_leaves([x.meta.get(_EXAMPLE) for x in (name, *name.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, Tensor)]
    is_usual = all(is_ours(x) and x.device == tensors[0].device for x in tensors)
    return tensors[0] if tensors and is_usual else None


def fuse_runs(graph: fx.Graph, is_wanted: Callable[[fx.Node], bool]) -> None:
    run: _Run | None = None
    for name in list(graph.nodes):
        is_number = isinstance(name.meta.get(_EXAMPLE), int | float | torch.SymInt | torch.SymFloat)
        is_apart = run is None or run.results.keys().isdisjoint(name.all_input_nodes)
        if name.op in ("placeholder", "get_attr") or is_size(name) or (is_number and is_apart):
            continue
        is_taken = name.op in ("call_function", "call_method") and is_wanted(name)
        like = _first_tensor(name) if is_taken else None
        if like is not None and run is None:
            run = _Run(like)
        if run is not None and not (
            like is not None and like.device == run.device and run.take(name)
        ):
            run.finish(name)
            run = None
