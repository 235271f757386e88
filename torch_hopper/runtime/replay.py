"""Cuts the host time of repeated calls.

Checks, tile choices and kernel arguments depend only on a call's signature. So one launch is
traced into straight-line Python, which keeps the tensor operations and the kernel calls alone.
A launch that reads a value, or computes with an address, depends on more, and is never replayed.
"""

import operator
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _torch_internals as internals
from .._torch_internals import tree_leaves, tree_map_only

ALIGNMENT = 16
"""In bytes: what TMA and vector accesses demand of addresses and strides."""
_PROPERTIES: Any = Tensor.shape, Tensor.dtype, Tensor.device, Tensor.itemsize, Tensor.is_meta
_IN_SIGNATURE = {
    *(Tensor.stride, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_contiguous),
    *(descriptor.__get__ for descriptor in _PROPERTIES),
}
_ALLOCATORS = Tensor.new_empty, torch.empty_like
_CONVERSIONS = Tensor.contiguous, Tensor.float, Tensor.int
_TRANSPOSES: Any = Tensor.T, Tensor.mT
_VIEWS = {
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.unsqueeze),
    *(Tensor.narrow, Tensor.split, Tensor.expand, Tensor.transpose, Tensor.__getitem__),
    *(descriptor.__get__ for descriptor in _TRANSPOSES),
}
"""Where a kernel takes only the address of such a view, the replay does not make it."""


def is_enabled() -> bool:
    return os.environ.get("TORCH_HOPPER_REPLAY") != "0"


def signature_function(schema: torch.FunctionSchema) -> Callable[..., tuple]:
    """Takes an op's arguments, and returns all but their alignment that its launch may depend on.

    It is generated, because a loop that asks each argument for its type costs more host time.
    """

    def tensor(x: str) -> str:
        return f"{x}.shape, {x}.stride(), {x}.dtype, {x}.get_device()"

    # A thread has replays of its own, as its first calls give it a CUDA context.
    state = threading.current_thread, internals.is_deterministic, internals.sm_carveout
    scope: dict[str, Any] = {f"_state{index}": read for index, read in enumerate(state)}
    parameters, parts = [], [repr(schema.name), *(f"{name}()" for name in scope)]
    # Without a driver, asking for the current GPU raises.
    first, scope["_gpu"] = schema.arguments[0], internals.current_gpu
    is_list = isinstance(first.type, torch.ListType)
    witness = f"len({first.name}) and {first.name}[0]" if is_list else first.name
    parts.append(f"({witness}.is_cuda) and _gpu()")
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        forms = {
            "Tensor": tensor(name),
            "Optional[Tensor]": f"None if {name} is None else ({tensor(name)})",
            "List[Tensor]": f"tuple([({tensor('_item')}) for _item in {name}])",
            "List[int]": f"None if {name} is None else tuple({name})",
            "List[float]": f"None if {name} is None else tuple({name})",
        }
        parameters.append(f"{name}=None")
        parts.append(forms.get(kind, name))
    return eval(f"lambda {', '.join(parameters)}: ({', '.join(parts)})", scope)


class Misaligned(Exception):
    """A replay for aligned tensors was given others. It tests that, as it reads their addresses."""


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    items = (item for own in args for item in (own if isinstance(own, (list, tuple)) else (own,)))
    return [item for item in items if isinstance(item, Tensor)]


def misalignments(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() % ALIGNMENT for tensor in _tensors_in(args)])


def run_kernel(kernel: Callable[..., None], anchor: Tensor, *arguments: Any) -> None:
    """Calls it where a `Trace` can see."""
    if has_torch_function_unary(anchor):
        return handle_torch_function(run_kernel, (anchor,), kernel, anchor, *arguments)
    return kernel(anchor, *arguments)


def take_address(source: Callable[[], int], anchor: Tensor) -> int:
    """Calls it where a `Trace` can see, whose replay then calls it anew."""
    if has_torch_function_unary(anchor):
        return handle_torch_function(take_address, (anchor,), source, anchor)
    return source()


def _revealing(operation: Callable) -> tuple[Callable, Callable]:
    """An operator of `_Address` and its reflection, which compute with the plain number."""
    return lambda a, b: operation(int(a), b), lambda a, b: operation(b, int(a))


class _Address:
    """Remembers its origin through additions. Any other use but a test of its alignment reveals
    the number, which makes the trace opaque."""

    def __init__(self, value: int, source: str, verdict: SimpleNamespace) -> None:
        self.value, self.source, self._verdict = value, source, verdict

    def __index__(self) -> int:
        self._verdict.is_opaque = True
        return self.value

    def __bool__(self) -> bool:
        return self.value != 0

    def __add__(self, offset: int) -> "_Address":
        return _Address(self.value + int(offset), f"{self.source} + {int(offset)}", self._verdict)

    def __mod__(self, divisor: int) -> int:
        return (self.value if ALIGNMENT % divisor == 0 else int(self)) % divisor

    def __hash__(self) -> int:
        return hash(int(self))

    __radd__ = __add__
    __sub__, __rsub__ = _revealing(operator.sub)
    __mul__, __rmul__ = _revealing(operator.mul)
    __floordiv__, __rfloordiv__ = _revealing(operator.floordiv)
    __and__, __rand__ = _revealing(operator.and_)
    __or__, __ror__ = _revealing(operator.or_)
    __xor__, __rxor__ = _revealing(operator.xor)
    __lshift__, __rshift__ = _revealing(operator.lshift)[0], _revealing(operator.rshift)[0]
    __lt__, __gt__ = _revealing(operator.lt)
    __le__, __ge__ = _revealing(operator.le)
    __eq__ = _revealing(operator.eq)[0]


def _with_releases(lines: list[str]) -> Iterator[str]:
    """Deletes each tensor after the last use of it or its address, or a replay would hold all."""
    last_uses = {name: i for i, line in enumerate(lines) for name in re.findall(r"\bt\d+", line)}
    for index, line in enumerate(lines[:-1]):
        yield line
        yield from (f"del {name}" for name, last in last_uses.items() if last == index)
    yield lines[-1]


class Trace(TorchFunctionMode):
    """Run a launch on `inputs` under this mode, and give its result to `finish`."""

    def __init__(self, args: Sequence[Any]) -> None:
        super().__init__()
        # Aliases, so that one tensor in two places gets two names.
        self.inputs = tree_map_only(Tensor, Tensor.detach, args)
        self.constants: dict[str, Any] = {}
        self._named, self._numbers = WeakTensorKeyDictionary(), count()
        self._bases, self._optional_lines = WeakTensorKeyDictionary(), set[str]()
        # By index, because the last arguments may be left out where they have their default.
        targets = enumerate(map(self._targets, self.inputs))
        self.lines = [f"{target} = args[{index}]" for index, target in targets if target != "_"]
        names = [self._named[tensor] for tensor in _tensors_in(self.inputs)]
        addresses = list(map(self._address_of, names))
        if names and not any(misalignments(args)):
            bits, error = " | ".join(addresses), self._constant(Misaligned)
            self.lines.append(f"if ({bits}) & {ALIGNMENT - 1}: raise {error}")
        # Apart from the trace, as addresses outlive it in caches, and must keep no tensor alive.
        self._verdict, self._has_launched = SimpleNamespace(is_opaque=False), False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function is run_kernel:
            self._has_launched = True
            arguments = ", ".join(self._source(value, tvm_ffi.convert) for value in args[1:])
            self.lines.append(f"{self._constant(args[0])}({arguments})")
            return function(*tree_map_only(_Address, operator.attrgetter("value"), args))
        result = function(*args, **(kwargs or {}))
        if function is take_address:
            return _Address(result, f"{self._constant(args[0])}()", self._verdict)
        if function is Tensor.data_ptr:
            base = self._bases.get(args[0], args[0])
            address = _Address(base.data_ptr(), self._address_of(self._source(base)), self._verdict)
            return address if result == address.value else address + (result - address.value)
        if function in _IN_SIGNATURE or (function in _CONVERSIONS and result is args[0]):
            return result
        if function in _ALLOCATORS and result.is_cuda:
            layout = tuple(result.shape), result.stride(), result.dtype
            self._assign(result, internals.empty_strided_cuda(), layout, {})
        elif function is Tensor.__setitem__ or all(map(torch.is_tensor, tree_leaves(result))):
            self._assign(result, function, args, kwargs or {})
            if function in _VIEWS:
                self._note_views(args[0], tree_leaves(result))
        else:
            self._verdict.is_opaque = True
        return result

    def finish(self, outputs: Any) -> Callable[[Sequence[Any]], Any] | None:
        """The launch as a function of its arguments, unless it depended on more."""
        self.lines.append(f"return {self._source(outputs)}")
        if self._verdict.is_opaque or not self._has_launched:
            return None
        lines = _with_releases(self._needed_lines())
        exec("\n    ".join(["def replay(args):", *lines]), self.constants)
        return self.constants.pop("replay")

    def _address_of(self, name: str) -> str:
        """A variable, as many arguments may point into one tensor."""
        if (line := f"{name}_address = {name}.data_ptr()") not in self._optional_lines:
            self.lines.append(line)
            self._optional_lines.add(line)
        return f"{name}_address"

    def _note_views(self, source: Tensor, results: list[Tensor]) -> None:
        if all(t.numel() and t.untyped_storage() is source.untyped_storage() for t in results):
            for view in (view for view in results if view is not source):
                self._bases[view] = self._bases.get(source, source)
            self._optional_lines.add(self.lines[-1])

    def _needed_lines(self) -> list[str]:
        needed, used = [], set[str]()
        for line in reversed(self.lines):
            targets, _, value = line.rpartition(" = ")
            if line not in self._optional_lines or used.intersection(re.findall(r"\w+", targets)):
                needed.append(line)
                used.update(re.findall(r"\w+", value))
        return needed[::-1]

    def _assign(self, result: Any, function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        named = (f"{key}={self._source(value)}" for key, value in kwargs.items())
        arguments = ", ".join([*map(self._source, args), *named])
        self.lines.append(f"{self._targets(result)} = {self._constant(function)}({arguments})")

    def _targets(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._named.setdefault(value, f"t{next(self._numbers)}")
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._targets, value))}]"
        return "_"

    def _source(self, value: Any, convert: Callable[[Any], Any] = lambda value: value) -> str:
        if isinstance(value, _Address):
            return value.source
        if isinstance(value, Tensor):
            if value in self._named:
                return self._named[value]
            self._verdict.is_opaque |= value.numel() > 0
            return self._constant(value)
        if any(isinstance(leaf, (Tensor, _Address)) for leaf in tree_leaves(value)):
            items = "".join(f"{self._source(item, convert)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._constant(convert(value) if isinstance(value, tuple) else value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name
