"""All that one deferred call of a block did to tensors, so that it can be done again to others.

That is a few calls that ran at once, such as those on masks and tables, and then one program. It
is just what the deferral runs, so both give the same bits and save the same tensors.
"""

from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from . import watch
from .deferral import Deferral, Result
from .nodes import Call, Node, map_nodes
from .programs import Program
from .reading import READERS, functions_named
from .traces import PLAIN, Trace, tensors_in

_OF_LAYOUT = frozenset(functions_named("stride is_contiguous promote_types result_type"))
"""A call's signature settles what they give."""
_OF_NUMBERS = frozenset(functions_named("arange linspace zeros ones full empty rand randn randint"))
_REPEATS = frozenset(functions_named("repeat_interleave"))
_RESIZES = frozenset(functions_named("split tensor_split interpolate"))
"""A further tensor would hold sizes."""
_STATIC = {
    *READERS.keys() - {F.scaled_dot_product_attention},  # the choice of its back end is on no tape
    *functions_named(
        "zeros_like ones_like full_like new_zeros new_ones new_full tensor"
        " rand_like randn_like bernoulli bernoulli_ floor floor_ fill_ int long"
        " bool invert and or eq ne lt le gt ge logical_not logical_and logical_or all any where"
        " abs exp log clamp min max minimum maximum floordiv mod sum cumsum outer tril triu repeat"
        " roll flip detach complex polar embedding gather index_select"
    ),
}
"""The shapes of their results follow from those of their arguments, unless `_is_static` objects."""
_CONSTANTS = {int, float, bool, str, type(None), type(...), torch.Size, torch.dtype, torch.device}
_CONSTANTS |= {torch.memory_format}


class _UnfitError(Exception):
    """The message says what no tape holds."""


def _is_static(function: Callable, args: tuple, tensors: list[Tensor]) -> bool:
    if function in _OF_NUMBERS:
        return not tensors
    others = tensors[1:] if args and tensors and args[0] is tensors[0] else tensors
    if function in _REPEATS:
        return not others and len(args) > 1
    if function in _RESIZES:
        return not others
    if function not in _STATIC or (function is torch.where and len(args) < 3):
        return False
    if function is Tensor.__getitem__ and any(x.dtype in (torch.bool, torch.uint8) for x in others):
        return False
    return not any(x.numel() == 1 and not x.is_floating_point() for x in others)  # perhaps a size


class Tape:
    """It holds no tensor. Nodes stand for them."""

    def __init__(
        self,
        sources: dict[Node, int],
        calls: list[tuple[Call, list[Node]]],
        program: tuple[Program, list[Node], dict[int, Node]],
        result: Any,
    ) -> None:
        self._sources, self._calls, self._result = sources, calls, result
        self._program, self._inputs, self._outputs = program

    def run(self, tensors: Sequence[Tensor]) -> Any:
        values = {node: tensors[at] for node, at in self._sources.items()}
        fetch = values.__getitem__
        for (function, args, keywords), nodes in self._calls:
            result = function(*map_nodes(fetch, args), **(keywords and map_nodes(fetch, keywords)))
            values.update(zip(nodes, _tensors_of(result), strict=True))
        for at, value in self._program.run_as_one(list(map(fetch, self._inputs))).items():
            values[self._outputs[at]] = value
        return map_nodes(fetch, self._result)


def _tensors_of(result: Any) -> Sequence[Any]:
    return () if result is None else result if type(result) is tuple else (result,)


def _has_containers(result: Any) -> bool:
    """A tape would give copies of them, where the caller may share them with the block."""
    kind = type(result)
    return any(map(_has_containers, result)) if kind is tuple else kind in (list, dict)


def _placeholder() -> Node:
    return Node("input", (), None, [], None, None)


class Judge(Protocol):
    """Knows what the block's Python has done."""

    def refuse(self, reason: str) -> None: ...

    def sources(self) -> Sequence[Tensor] | None:
        """After the call: all tensors that it may have read. None if it must not be repeated."""


class Taping(Deferral):
    """A deferral that also makes a `tape`, if it can.

    Args:
        must_fuse: if not, a call that leaves no tape gives the bits that it would give undeferred.
    """

    def __init__(self, device: torch.device, kind: type, judge: Judge, must_fuse: bool) -> None:
        super().__init__(device, kind)
        self.tape: Tape | None = None
        self.must_fuse, self._judge = must_fuse, judge
        self._has_run = False
        self._nodes: dict[int, tuple[Node, Tensor]] = {}
        self._unknown: dict[Node, Tensor] = {}
        self._calls: list[tuple[Call, list[Node]]] = []
        self._outputs: dict[int, Node] = {}

    def _with_nodes(self, value: Any, tensors: list[Tensor]) -> Any:
        kind = type(value)
        if kind in PLAIN:
            if id(value) not in self._nodes:
                self._nodes[id(value)] = (node := _placeholder()), value
                self._unknown[node] = value
            tensors.append(value)
            return self._nodes[id(value)][0]
        if kind is Result:
            return self._outputs.setdefault(value.at, _placeholder())
        if kind is tuple or kind is list:
            return kind(self._with_nodes(item, tensors) for item in value)
        if kind is dict:
            return {name: self._with_nodes(item, tensors) for name, item in value.items()}
        if kind is slice:
            return slice(*self._with_nodes((value.start, value.stop, value.step), tensors))
        if kind not in _CONSTANTS:
            raise _UnfitError(f"it passes on a {kind.__name__}")
        return value

    def _call_now(self, function: Callable, args: tuple, keywords: dict) -> Any:
        given = tensors_in((*args, *keywords.values()))
        required = [x.requires_grad for x in given]
        if not self.must_fuse and torch.is_grad_enabled() and any(required):
            self._catch_up()  # a checkpoint knows what is saved only by its order
        try:
            result = function(*args, **keywords)
        except BaseException:
            self._judge.refuse("it catches an error")  # which values may have caused
            raise
        if required != [x.requires_grad for x in given]:  # its signature is read afterwards
            self._judge.refuse("a tensor gains a gradient")
        try:
            if function not in _OF_LAYOUT and not self._has_run:
                self._note(function, args, keywords, _tensors_of(result))
        except _UnfitError as reason:
            self._judge.refuse(str(reason))
        return result

    def _note(self, function: Callable, args: tuple, keywords: dict, results: Sequence) -> None:
        tensors: list[Tensor] = []
        call = Call(function, *self._with_nodes((args, keywords), tensors))
        if not (_is_static(function, args, tensors) and all(type(x) in PLAIN for x in results)):
            raise _UnfitError(f"it calls {getattr(function, '__name__', function)}")
        self._calls.append((call, nodes := [_placeholder() for _ in results]))
        for node, tensor in zip(nodes, results, strict=True):
            self._nodes[id(tensor)] = node, tensor

    def _before_native_call(self, frame: FrameType, function: Any) -> None:
        if not watch.is_harmless(frame, function):
            self._judge.refuse(f"it calls {function.__name__}")
        super()._before_native_call(frame, function)

    def _multi_head_attention(self, args: tuple, keywords: dict) -> Any:
        if self._has_run and not self.must_fuse:
            self._catch_up()
            return F.multi_head_attention_forward(*args, **keywords)
        self.must_fuse = True  # its steps are no longer PyTorch's
        return super()._multi_head_attention(args, keywords)

    def _run(self, trace: Trace, wanted: Collection[int], written: tuple) -> dict[int, Tensor]:
        try:
            if self._has_run or not self._returned or trace.held():
                raise _UnfitError("it reads or keeps what it has computed")
            if (sources := self._judge.sources()) is not None:
                self.tape = self._tape(trace, wanted, sources)
        except _UnfitError as reason:
            self._judge.refuse(str(reason))
        self._has_run = True
        self._nodes, self._unknown = {}, {}
        if self.tape is not None or self.must_fuse:
            return trace.run(wanted, written)
        return trace.run_unfused()

    def _tape(self, trace: Trace, wanted: Collection[int], sources: Sequence[Tensor]) -> Tape:
        if _has_containers(self._returned):
            raise _UnfitError("it returns a list or a dict")
        program, inputs = trace.program(wanted, ())
        nodes, (result,) = self._with_nodes((inputs, self._returned), [])
        places = {id(tensor): at for at, tensor in enumerate(sources)}
        if not all(id(tensor) in places for tensor in self._unknown.values()):
            raise _UnfitError("it reads a tensor of unknown origin")
        if any(vars(x) for node, x in self._nodes.values() if node not in self._unknown):
            raise _UnfitError("it sets an attribute of a tensor")
        found = {node: places[id(tensor)] for node, tensor in self._unknown.items()}
        return Tape(found, self._calls, (program, nodes, self._outputs), result)
