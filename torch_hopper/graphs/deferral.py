"""Runs a block's own `forward` with the calls that we know deferred, and then fuses those.

Such a call gives a `Pending` tensor, which has a shape and a dtype but no values. The graph runs at
the block's end, and before any other call that needs it to. Each pending tensor that is still held
then becomes the plain tensor that it stood for. So the block's Python runs as it would without us,
with its hooks, branches and side effects, and nothing is kept that could get out of date.
"""

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from ..runtime.checks import FLOATS, HALVES
from ..runtime.pending import Pending, refuse_unseen_use
from . import watch
from .multi_head import multi_head_attention, suitable_call
from .nodes import Call, Graph, Node, map_nodes
from .reading import HEAVY, READERS, functions_named, read
from .rules import fuse

_QUERIES = frozenset(
    functions_named(
        "shape dtype device ndim is_cuda is_cpu is_nested layout requires_grad size dim numel len"
        " is_floating_point is_complex"
    )
)
_ONLY_READ = frozenset(
    functions_named(
        "view reshape flatten unflatten squeeze unsqueeze transpose permute expand getitem stride"
        " is_contiguous contiguous to float type_as add sub mul new_zeros new_ones new_full"
    )
)
"""These may get an input of the graph before it has run."""
_DRAWS = re.compile("rand|dropout|bernoulli|normal_?$|uniform|multinomial")
_WRITES = re.compile(r"[a-z]_$|^__(setitem|iadd|isub|imul|itruediv|ipow)__$")
_PLAIN = Tensor, nn.Parameter
_DTYPES: dict[tuple, torch.dtype] = {}
_HAVE_NATIVE_CALLS: "weakref.WeakSet[type]" = weakref.WeakSet()


@lru_cache(maxsize=256)
def _blank(shape: torch.Size) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, device="meta")


class _EagerGraph(Graph):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.gemm_dtypes = device, HALVES if device.type == "cuda" else FLOATS
        self.has_gradients, self.autocast = self.modes = _modes(device.type)
        self.device_type = device.type
        self.inputs: dict[int, Node] = {}
        self.pending: list[weakref.ref] = []

    blank = staticmethod(_blank)  # type: ignore[assignment]

    def result_dtype(self, call: Call) -> torch.dtype:
        """PyTorch is asked once, on tensors without rows."""
        x, *others = nodes = [x for x in (*call.args, *call.keywords.values()) if type(x) is Node]
        key = call.function, self.device, self.autocast, *[(x.dtype, not x.shape) for x in nodes]
        if key not in _DTYPES:
            shapes = {node: node.shape for node in others} | {x: (0, *x.shape)}
            args, keywords = map_nodes(
                lambda node: torch.empty(shapes[node], dtype=node.dtype, device=self.device),
                call[1:],
            )
            _DTYPES[key] = call.function(*args, **keywords).dtype
        return _DTYPES[key]

    def product_dtype(self, *factors: Node) -> torch.dtype | None:
        dtypes = {factor.dtype for factor in factors}
        if not dtypes <= {*FLOATS}:
            return None
        return self.autocast or (dtypes.pop() if len(dtypes) == 1 else None)

    def are_one_input(self, first: Node, second: Node) -> bool:
        return first.dtype is second.dtype and first.value.is_set_to(second.value)

    def may_meet(self, function: Callable, arguments: Any) -> bool:
        """Whether a call that is not deferred might read its results, or change its inputs."""
        tensors = [x for x in internals.tree_leaves(arguments) if isinstance(x, Tensor)]
        if not all(type(x) in _PLAIN and x.layout is torch.strided for x in tensors):
            return True
        if _DRAWS.search(function.__name__) and any(x.kind == "dropout" for x in self.nodes):
            return True  # a seed then gives what it gave without us
        self.inputs = {key: node for key, node in self.inputs.items() if node.users}
        if function in _ONLY_READ and "out" not in arguments[1]:
            return False
        memories = {x.untyped_storage() for x in tensors}
        return any(node.value.untyped_storage() in memories for node in self.inputs.values())

    def expect_write(self, tensor: Any) -> None:
        """No rule will then have a backward read it, where PyTorch's reads a copy."""
        written = []
        if type(tensor) is Pending:
            written = [tensor.node.latest()]
            while written[0].kind == "view":
                written = [written[0].operands[0]]
        elif type(tensor) in _PLAIN and tensor.layout is torch.strided:
            memory = tensor.untyped_storage()
            written = [x for x in self.inputs.values() if x.value.untyped_storage() is memory]
        while written:
            (node := written.pop()).is_written = True
            written += [user for user in node.users if user.kind == "view"]

    def is_held(self, node: Node) -> bool:
        return node.origin is not None and node.origin() is not None and node.successor is None

    def nodes_for(self, values: Any, sources: list[Node]) -> list:
        """Raises a TypeError for a tensor that no kernel takes."""
        found = []
        for value in values:
            kind = type(value)
            if kind is Pending:
                value = value.node if value.node.successor is None else value.node.latest()
                sources += (value,)
            elif kind is Tensor or kind is nn.Parameter:
                sources += (value := self.inputs.get(id(value)) or self._input(value),)
            elif kind is tuple or kind is list:
                value = kind(self.nodes_for(value, sources))
            elif kind is slice:
                if not {type(value.start), type(value.stop), type(value.step)} <= {int, type(None)}:
                    raise TypeError
            elif kind is not int and isinstance(value, Tensor):
                raise TypeError
            found += (value,)
        return found

    def _input(self, x: Tensor) -> Node:
        if x.device != self.device or x.layout is not torch.strided or x.is_nested:
            raise TypeError
        node = self.inputs[id(x)] = Node("input", (), None, [], x.shape, x.dtype)
        node.value, node.is_contiguous = x, x.is_contiguous()
        node.requires_grad = self.has_gradients and x.requires_grad
        return node

    def tensor_for(self, node: Node | None) -> Any:
        if node is None or node.call is None:
            return node and node.value
        if node.origin is not None and (tensor := node.origin()) is not None:
            return tensor
        tensor = internals.wrapper_tensor(
            Pending, node.shape, node.dtype, self.device, requires_grad=node.requires_grad
        )
        tensor.node, node.origin = node, weakref.ref(tensor)
        self.pending += (node.origin,)
        return tensor

    def run(self, result: Any) -> Any:
        """Gives the values of the kept nodes in `result`."""
        held: dict[Node, list[Tensor]] = {}
        for reference in self.pending:
            if (tensor := reference()) is not None:
                held.setdefault(tensor.node.latest(), []).append(tensor)
        for node in held:
            node.is_kept = True
        with internals.without_torch_dispatch():
            fuse(self)
        with _in_modes(self.device.type, self.modes):
            self._compute(held)
        result = _values_in_place(result)
        for node in (*self.nodes, *self.inputs.values()):
            vars(node).clear()  # they refer to each other, and some to tensors
        return result

    def _compute(self, held: dict[Node, list[Tensor]]) -> None:
        for node in list(self.in_order()):
            args, keywords = map_nodes(_value, node.call[1:])
            node.value = node.call.function(*args, **keywords)
            del args, keywords
            for tensor in held.get(node, ()):
                _give(node, tensor)
            for source in node.sources:
                source.users.remove(node)
                if not source.is_needed:
                    source.value = None


def _give(node: Node, tensor: Any) -> None:
    """Later calls read that very tensor, so that it lies on the way of their gradients."""
    is_linked = node.kind == "view" or node.value.requires_grad
    if not internals.become(tensor, node.value[...] if is_linked else node.value.detach()):
        refuse_unseen_use()
    del tensor.node
    node.value = tensor


def _value(node: Node) -> Any:
    return node.value


def _modes(device: str) -> tuple[bool, torch.dtype | None]:
    """Whether gradients are recorded, and autocast's dtype."""
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return torch.is_grad_enabled(), dtype


@contextmanager
def _in_modes(device: str, modes: tuple[bool, torch.dtype | None]) -> Iterator[None]:
    if modes == _modes(device):
        yield
        return
    with torch.set_grad_enabled(modes[0]), torch.autocast(device, modes[1], modes[1] is not None):
        yield


class _Deferral(TorchFunctionMode):
    def __init__(self, device: torch.device, kind: type) -> None:
        super().__init__()
        self._device, self._kind = device, kind
        self._graph: _EagerGraph | None = None
        self._is_busy = self._has_ended = self._is_watching = self._is_entered = False
        self._native_caller: FrameType | None = None

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = kwargs or {}
        if self._is_busy or function in _QUERIES:
            return function(*args, **keywords)
        if function is F.multi_head_attention_forward:
            return self._multi_head_attention(args, keywords)
        self._is_busy = True
        try:
            if function in READERS and (result := self._defer(function, args, keywords)):
                return result[0]
            if self._graph is not None and self._graph.may_meet(function, (args, keywords)):
                if args and (_WRITES.search(function.__name__) or keywords.get("inplace")):
                    self._graph.expect_write(args[0])
                self._catch_up()
            return function(*args, **keywords)
        finally:
            self._is_busy = self._has_ended

    def _defer(self, function: Callable, args: tuple, keywords: dict) -> tuple | None:
        """The call's result in a tuple, unless it must run now."""
        if self._graph is None or not self._graph.nodes:
            self._graph = _EagerGraph(self._device)
        graph, sources = self._graph, []  # type: ignore[var-annotated]
        if graph.modes != _modes(graph.device_type):
            return None
        try:
            given = tuple(graph.nodes_for(args, sources))
            if keywords:
                values = graph.nodes_for(keywords.values(), sources)
                keywords = dict(zip(keywords, values, strict=True))
        except TypeError:
            return None
        if graph.has_gradients and function not in HEAVY and all(map(_is_constant, sources)):
            return None  # a table that is cached now must not change what a checkpoint saves
        with internals.without_torch_dispatch():
            result = read(graph, Call(function, given, keywords), sources)
        if type(result) is not Node:
            return None if result is None else (tuple(map(graph.tensor_for, result)) or None,)
        if sources[0].successor is result:  # it is a call in place
            result.origin = weakref.ref(args[0])
        return (graph.tensor_for(result),)

    def _multi_head_attention(self, args: tuple, keywords: dict) -> Any:
        """Its steps are deferred one by one."""
        dtypes = HALVES if self._device.type == "cuda" else FLOATS
        is_taken = (_modes(self._device.type)[1] or args[0].dtype) in dtypes
        if is_taken and (call := suitable_call(args, keywords, reads_weights=True)):
            with self:
                return multi_head_attention(call)
        self._catch_up()
        return F.multi_head_attention_forward(*args, **keywords)

    def _catch_up(self, result: Any = None) -> Any:
        graph, self._graph = self._graph, None
        if graph is None or not graph.nodes:
            return result
        was_busy, self._is_busy = self._is_busy, True
        sys.setprofile(None) if self._is_watching else None
        try:
            return graph.run(result)
        finally:
            self._is_busy = was_busy
            sys.setprofile(self._on_event) if self._is_watching else None

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._is_busy:
            if frame is self._native_caller and event != "c_call":
                self._native_caller, self._is_busy = None, False
        elif event == "c_call" and not watch.is_harmless(frame, function):
            _HAVE_NATIVE_CALLS.add(self._kind)
            if watch.ends_deferral(function):
                self._end()
            else:
                self._catch_up()
                self._native_caller, self._is_busy = frame, True

    def _end(self, result: Any = None) -> Any:
        self._is_busy = self._has_ended = True
        if self._is_watching:
            self._is_watching = False
            sys.setprofile(None)
        if self._is_entered and internals.innermost_function_mode() is self:
            self._is_entered = False
            self.__exit__(None, None, None)
        return self._catch_up(result)

    def run(self, forward: Callable, args: tuple, keywords: dict, may_watch: bool) -> Any:
        self._is_entered, self._is_watching = bool(self.__enter__()), may_watch
        sys.setprofile(self._on_event) if may_watch else None
        try:
            result = _nodes_in_place(forward(*args, **keywords))
        except BaseException:
            self._end()
            raise
        return self._end(result)


def _is_constant(node: Node) -> bool:
    return node.call is None and not node.requires_grad


def _nodes_in_place(result: Any) -> Any:
    """A tensor that only the block's result holds need not be turned into another."""
    if type(result) is Pending:
        (node := result.node.latest()).is_kept = True
        return node
    return tuple(map(_nodes_in_place, result)) if type(result) is tuple else result


def _values_in_place(result: Any) -> Any:
    if type(result) is Node:
        return result.value
    return tuple(map(_values_in_place, result)) if type(result) is tuple else result


@internals.skipped_by_dynamo
def run_deferred(kind: type, forward: Callable, args: tuple, keywords: dict[str, Any]) -> Any:
    """`forward(*args, **keywords)`, for a block of this class."""
    x = next((x for x in (*args, *keywords.values()) if isinstance(x, Tensor)), None)
    is_taken = x is not None and type(x) in _PLAIN and (x.is_cuda or x.is_cpu)
    is_within = type(internals.innermost_function_mode()) is _Deferral
    if x is None or not is_taken or is_within or internals.is_transformed():
        return forward(*args, **keywords)
    # A thread has one profile function. Without ours, a block must be known to need none.
    may_watch = sys.getprofile() is None
    if not may_watch and kind in _HAVE_NATIVE_CALLS:
        return forward(*args, **keywords)
    return _Deferral(x.device, kind).run(forward, args, keywords, may_watch)
