"""The calls that a block has deferred so far.

All sequences of calls that have been seen form a tree. So a known call costs one look-up, and a
known sequence has its program. New sizes cost one graph for all the layers that are alike.
"""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from ..blocks.images import has_channels_last
from ..runtime.pending import Pending, refuse_unseen_use
from .attention import is_wanted
from .nodes import Node
from .programs import ITSELF, Modes, Program, TracedGraph, call_of
from .reading import HEAVY, functions_named
from .spelt_attention import is_softmax

PLAIN = Tensor, nn.Parameter
_CONSTANTS = {int, str, type(None), type(...), torch.dtype, torch.device}
_WRITERS = frozenset(functions_named("add_ sub_ mul_ div_ pow_ masked_fill_ copy_ setitem"))
_WRITERS |= frozenset(functions_named("iadd isub imul itruediv ipow"))
_ONLY_READ = frozenset(
    functions_named(
        "view reshape flatten unflatten squeeze unsqueeze transpose permute expand getitem stride"
        " is_contiguous contiguous to float type_as add sub mul new_zeros new_ones new_full"
        " new_empty"
    )
)
"""These may get an input of the deferred calls before those have run."""
_MOST_STEPS = 16_384


class _Step:
    """Where a sequence of calls has led."""

    count = 0

    def __init__(self, result: Any = None, draws: bool = False) -> None:
        self.result, self.draws = result, draws
        """The attributes of each pending tensor that the last call gives, or `ITSELF`."""
        self.following: dict[tuple, _Step | None] = {}
        self.programs: dict[tuple, Program] = {}


_ROOTS: dict[tuple[torch.device, Modes], _Step] = {}


class _UnfitError(Exception):
    """A call has an argument that no graph takes."""


def _detached(ctx: Any, x: Tensor) -> Tensor:
    ctx.set_materialize_grads(False)
    return x.detach()


_twin = internals.bare_apply("HopperTwin", _detached, lambda ctx, grad: grad)
"""Another tensor on the same memory. A view would lose its hooks at a write."""


def _draws(node: Node) -> bool:
    is_dropping = node.kind == "sdpa" and node.operands[3].get("dropout_p")
    return node.kind in ("dropout", "seed") or is_dropping


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
    return found


class Trace:
    def __init__(self, device: torch.device, modes: Modes) -> None:
        self.device, self.modes = device, modes
        self.calls: list[tuple] = []
        self._results: list[Any] = []
        self._step = _ROOTS.get((device, modes)) or _ROOTS.setdefault((device, modes), _Step())
        self._inputs: list[Tensor] = []
        self._keys: dict[Any, tuple] = {}
        """Of the inputs, each by its identity."""
        self._pending: list[weakref.ref] = []
        self._graph: TracedGraph | None = None
        """It is made at the first call that is new."""
        self._is_constant = True
        self.has_blank = False
        """Whether it has an `empty_like`, which requires a gradient as its source does."""

    def _key(self, values: Any) -> tuple:
        keys: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is Pending:
                value, self._is_constant = value.hopper_key, False
            elif kind is Tensor or kind is nn.Parameter:
                value = self._input_key(value)
            elif kind is float or kind is bool:
                value = kind, value
            elif kind is tuple or kind is list or kind is torch.Size:
                value = list if kind is list else tuple, *self._key(value)
            elif kind is slice:
                value = slice, *self._key((value.start, value.stop, value.step))
                if tuple in map(type, value):
                    raise _UnfitError
            elif kind not in _CONSTANTS:
                raise _UnfitError
            keys += (value,)
        return tuple(keys)

    def _input_key(self, x: Tensor) -> tuple:
        if x.device != self.device or x.layout is not torch.strided or x.is_nested:
            raise _UnfitError
        if x.is_cpu and type(x) is Tensor and not x.untyped_storage().resizable():
            raise _UnfitError  # NumPy may share its memory, and write it unseen
        has_gradient, shape, dtype = x.requires_grad and self.modes.has_gradients, x.shape, x.dtype
        self._is_constant = self._is_constant and not has_gradient
        # Queries and keys may each have made their own view of one table.
        identity = id(x) if has_gradient else (x.data_ptr(), shape, x.stride(), dtype, x.is_conj())
        if identity not in self._keys:
            facts = shape, dtype, has_gradient, x.is_contiguous(), has_channels_last(x)
            self._keys[identity] = Tensor, len(self._inputs), *facts
            self._inputs += (x,)
        return self._keys[identity]

    def held(self) -> dict[int, Tensor]:
        return {at: x for at, ref in enumerate(self._pending) if (x := ref()) is not None}

    def _may_gain_gradient(self, args: tuple) -> bool:
        """By a write, after which its `requires_grad` would be out of date."""
        return self.modes.has_gradients and not (args and getattr(args[0], "hopper_grad", False))

    def defer(self, function: Callable, args: tuple, keywords: dict[str, Any]) -> Any:
        """The call's result, or `NotImplemented` if it must run now."""
        known, self._is_constant, step = len(self._inputs), True, None
        try:
            writes = function in _WRITERS or ("inplace" in keywords and keywords["inplace"])
            if writes and self._may_gain_gradient(args):
                raise _UnfitError
            positional, named = self._key(args), self._key(keywords.values()) if keywords else ()
            key = function, positional, (*keywords,), named, (*self.held(),) if writes else ()
        except _UnfitError:
            pass
        else:
            # A table that is cached in this call must not change what a checkpoint saves.
            waits = not (self._is_constant and self.modes.has_gradients) or function in HEAVY
            if function is torch.randint:  # it waits only for its turn among the draws
                waits = self._step.draws
            if waits:
                following = self._step.following
                step = following[key] if key in following else self._learn(key)
        if step is None:
            for _ in self._inputs[known:]:
                self._inputs.pop(), self._keys.popitem()
            return NotImplemented
        self._step, result = step, step.result
        self.calls += (key,)
        self._results += (result,)
        self.has_blank |= function is torch.empty_like
        if result is ITSELF:
            return args[0] if args else keywords["input"]
        if type(result) is dict:
            return self._pending_tensor(result)
        return tuple([facts and self._pending_tensor(facts) for facts in result]) or None

    def _pending_tensor(self, facts: dict[str, Any]) -> Tensor:
        tensor = internals.wrapper_tensor(
            Pending, facts["shape"], facts["dtype"], self.device, requires_grad=facts["hopper_grad"]
        )
        tensor.__dict__ = {**facts}
        self._pending += (weakref.ref(tensor),)
        return tensor

    def _whole_graph(self) -> TracedGraph:
        _Step.count += 1
        if _Step.count > _MOST_STEPS:
            _Step.count = 0
            _ROOTS.clear()
        if self._graph is None:
            self._graph = TracedGraph(self.device, self.modes)
        for key in self.calls[self._graph.taken :]:
            self._graph.take(key)
        return self._graph

    def _learn(self, key: tuple) -> _Step | None:
        with internals.without_torch_dispatch():
            graph = self._whole_graph()
            known = len(graph.nodes)
            result, index = graph.take(key), iter(range(len(self._pending), len(graph.results)))

        def facts(node: Node) -> dict[str, Any]:
            shape, is_cuda = torch.Size(node.shape), self.device.type == "cuda"
            ours = {"hopper_key": (Pending, next(index)), "hopper_grad": node.requires_grad}
            ours["hopper_is_softmax"] = is_softmax(node)
            return {"shape": shape, "dtype": node.dtype, "is_cuda": is_cuda, **ours}

        if type(result) is Node:
            result = facts(result)
        elif type(result) is tuple:
            result = tuple(node and facts(node) for node in result)
        draws = self._step.draws or any(map(_draws, graph.nodes[known:]))
        step = self._step.following[key] = None if result is None else _Step(result, draws)
        return step

    def may_meet(self, function: Callable, args: tuple, keywords: dict[str, Any]) -> bool:
        """Whether a call that is not deferred might read our results, or change our inputs."""
        tensors = tensors_in((*args, *keywords.values()))
        if not all(type(x) in PLAIN and x.layout is torch.strided for x in tensors):
            return True
        if function in _ONLY_READ and "out" not in keywords:
            return False
        # It may draw too, and a seed must give what it gave without us.
        return self._step.draws or any(map(self.keys_of, tensors))

    def keys_of(self, tensor: Any) -> tuple:
        """Of the pending tensor, or of the inputs that share its memory."""
        if type(tensor) is Pending:
            return (tensor.hopper_key,)
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided:
            return ()
        memory, inputs = tensor.untyped_storage(), self._inputs
        return tuple(x for x in self._keys.values() if inputs[x[1]].untyped_storage() is memory)

    def program(self, kept: Collection[int], written: tuple) -> tuple[Program, list[Tensor]]:
        """The one that computes these results, and its arguments."""
        key = (*sorted({*kept}),), written, is_wanted()
        if (program := self._step.programs.get(key)) is None:
            with internals.without_torch_dispatch():
                program = self._step.programs[key] = self._whole_graph().program(*key[:2])
        return program, program.arguments(self._inputs)

    def run(self, wanted: Collection[int], written: tuple) -> dict[int, Tensor]:
        """Gives each pending tensor that is held its values, and returns the `wanted` ones'."""
        held = self.held()
        program, inputs = self.program((*held, *wanted), written)
        return program.run(inputs, partial(_give, held)) if held else program.run_as_one(inputs)

    def run_unfused(self) -> dict[int, Tensor]:
        """As `run`, but by the very calls that were deferred."""
        held, values = self.held(), list[Tensor]()

        def tensor(kind: type, index: int, *_: Any) -> Tensor:
            return values[index] if kind is Pending else self._inputs[index]

        for key, expected in zip(self.calls, self._results, strict=True):
            function, args, keywords = call_of(key, tensor)
            result = function(*args, **keywords)
            if type(expected) is dict:
                expected, result = [expected], [result]
            for value in () if expected is ITSELF or not expected else compress(result, expected):
                values.append(_give(held, len(values), value, args))
        return dict(enumerate(values))


def _aliased(value: Tensor, args: tuple) -> Tensor | None:
    """The call's first argument, if `contiguous`, `reshape` or the like has made no copy of it."""
    first = args[0] if args else None
    first = first[0] if type(first) is tuple else first  # the parts of a split
    first = first if isinstance(first, Tensor) else None
    is_alias = first is not None and first.untyped_storage() is value.untyped_storage()
    return first if is_alias else None


def _give(held: dict[int, Tensor], index: int, value: Tensor, args: tuple) -> Tensor:
    """Later calls read the very tensor, so that it lies on the way of their gradients."""
    if (tensor := held.get(index)) is None:
        return value
    source = _aliased(value, args)
    if not internals.become(tensor, _twin(value) if source is None else value[...]):
        refuse_unseen_use()
    for name in Pending.FACTS:
        del tensor.__dict__[name]
    if value is source and value.requires_grad:  # a hook must see the uses under both names
        vars(tensor)["register_hook"] = value.register_hook
    return tensor
