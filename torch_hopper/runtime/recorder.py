"""Records a launch while it runs.

Checks, tile choices and kernel arguments depend only on a call's signature, so later calls need
only repeat its kernels and its PyTorch ops. Views are not recorded: a tensor is known by its
storage. A launch that reads a value, or computes with an address, depends on more, and is opaque.
"""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._torch_internals import LightDispatchMode, schema_of
from ..specs.arguments import packer
from ..specs.base import Spec
from .recording import (
    Buffer,
    KernelLaunch,
    Layout,
    Recording,
    Relocation,
    TorchOp,
    View,
    leaves,
    mapped,
)

ALIGNMENT = 16
"""In bytes: what TMA and vector accesses demand of addresses and strides."""
_aten = torch.ops.aten
_ALLOCATORS = {
    *(_aten.new_empty.default, _aten.empty.memory_format, _aten.empty_like.default),
    *(_aten.new_empty_strided.default, _aten.empty_strided.default),
}
_OF_SIGNATURES = {_aten.promote_types, _aten.result_type, _aten.can_cast, _aten.is_same_size}
"""They give no tensor, and read no value."""
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_launching: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
active_recorder = _launching.get
"""That of the running launch."""


def _revealing(operation: Callable) -> tuple[Callable, Callable]:
    """An operator of `Address` and its reflection, which compute with the plain number."""
    return lambda a, b: operation(int(a), b), lambda a, b: operation(b, int(a))


class Address:
    """Remembers its buffer through additions. Any other use but a test of its alignment reveals
    the number, which makes the launch opaque."""

    __slots__ = "buffer", "offset", "value"

    def __init__(self, value: int, buffer: Buffer | None, offset: int = 0) -> None:
        self.value, self.buffer, self.offset = value, buffer, offset

    def __index__(self) -> int:
        give_up()
        return self.value

    def __bool__(self) -> bool:
        return True

    def __add__(self, more: int) -> "Address":
        return Address(self.value + int(more), self.buffer, self.offset + int(more))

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


def give_up() -> None:
    """The running launch depends on more than its signature."""
    if recorder := active_recorder():
        recorder.is_opaque = True


def relocated(spec: Spec, kernel: Callable[..., None], arguments: list[Any]) -> KernelLaunch:
    """All but the last of the arguments may be addresses, or tables that hold some."""
    relocations = []

    def number(value: Any, argument: int, entry: int) -> Any:
        if type(value) is not Address:
            return value
        relocations.append(Relocation(argument, entry, value.buffer, value.offset))
        return value.value

    for index in range(1, len(arguments) - 1):
        if isinstance(value := arguments[index], tuple):
            arguments[index] = tuple([number(x, index, i) for i, x in enumerate(value)])
        else:
            arguments[index] = number(value, index, -1)
    return KernelLaunch(spec, kernel, arguments, relocations)


def with_arguments(launch: KernelLaunch, spec: Spec) -> KernelLaunch:
    """The same kernel, on the run-time fields of `spec`."""
    return relocated(spec, launch.kernel, [launch.arguments[0], *packer(spec)(spec)])


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Recorder(LightDispatchMode):
    """Run the work on `inputs` under this mode, and give its result to `finish`.

    `launch_of` takes an op that the mode meets, and gives what launches its kernels, if it is ours.
    """

    def __init__(
        self,
        args: Sequence[Any],
        device: torch.device,
        launch_of: Callable[[Any], Callable[..., Any] | None] = lambda _: None,
    ) -> None:
        """`args` has no lists."""
        super().__init__()
        self.is_opaque, self._recording, self._launch_of = False, Recording(device), launch_of
        self.has_met_strangers = False
        """Tensors that are no inputs, and that the work has not made."""
        self._buffers: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()
        self._args, self.inputs = args, list(args)
        for place, tensor in enumerate(args):
            if isinstance(tensor, Tensor):
                self.inputs[place] = self._with_own_storage(tensor)
                self._recording.inputs[self._add_buffer(self.inputs[place])] = place

    def _with_own_storage(self, tensor: Tensor) -> Tensor:
        """Inputs that share a storage in this call need not in the next."""
        if (storage := tensor.untyped_storage()) not in self._buffers:
            return tensor.detach()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage[:], *place)

    def _add_buffer(self, tensor: Tensor, is_empty: bool = False) -> Buffer:
        storage, start = tensor.untyped_storage(), _start(tensor)
        buffer = self._buffers[storage] = Buffer(_layout(tensor), storage.nbytes(), start, is_empty)
        return buffer

    def _find(self, tensor: Tensor) -> tuple[Buffer, int]:
        """Its buffer, and its offset there."""
        if (buffer := self._buffers.get(tensor.untyped_storage())) is None:
            self.is_opaque = self.has_met_strangers = True
            buffer = self._add_buffer(tensor)
        return buffer, _start(tensor) - buffer.start

    def view_of(self, tensor: Tensor) -> View:
        buffer, offset = self._find(tensor)
        return View(buffer, _layout(tensor), offset)

    def address(self, tensor: Tensor) -> Any:
        return (value := tensor.data_ptr()) and Address(value, *self._find(tensor))

    def launching(self, launch: Callable[..., Any], args: Sequence[Any], options: dict) -> Any:
        token = _launching.set(self)
        try:
            with self:
                return launch(*args, **options)
        finally:
            _launching.reset(token)

    def run_kernel(self, spec: Spec, kernel: Callable[..., None], arguments: list[Any]) -> None:
        self.is_opaque |= any(type(value) is int and value for value in arguments)
        self._recording.events.append(launch := relocated(spec, kernel, arguments))
        kernel(*launch.arguments)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if launch := self._launch_of(op):
            return self.launching(launch, args, options)
        result = op(*args, **options)
        tensors = [result] if isinstance(result, Tensor) else leaves(result, Tensor)
        is_new = [tensor.untyped_storage() not in self._buffers for tensor in tensors]
        if op in _ALLOCATORS and result.device == self._recording.device:
            self._add_buffer(result, is_empty=True)
        elif op is _aten.lift_fresh.default:  # a Python number that became a tensor
            self._note(result.clone().clone, (), {}, [result], [True])
        elif (writes := schema_of(op).is_mutable) and torch.Tag.inplace_view in op.tags:
            self.is_opaque |= self._find(result)[0].size != result.untyped_storage().nbytes()
        elif writes or any(is_new) or not (tensors or op.overloadpacket in _OF_SIGNATURES):
            self.is_opaque |= not _is_repeatable(op, args, tensors)
            self._note(op, args, options, tensors, is_new)
        return result

    def _note(
        self, op: Any, args: tuple, options: dict, results: list[Tensor], is_new: list[bool]
    ) -> None:
        args, values = mapped((args, list(options.values())), Tensor, self.view_of)
        buffers = [
            self._add_buffer(tensor)
            if new and tensor.untyped_storage() not in self._buffers
            else None
            for tensor, new in zip(results, is_new, strict=True)
        ]
        named = dict(zip(options, values, strict=True))
        self._recording.events.append(
            TorchOp(op, args, named, leaves((args, values), View), buffers)
        )

    def finish(self, outputs: Any) -> tuple[Any, Recording | None]:
        """The outputs as a plan would give them, and the recording unless it is opaque."""
        made: dict[View, Tensor] = {}

        def real(tensor: Tensor) -> Tensor:
            if (view := self.view_of(tensor)) not in made:
                place = self._recording.inputs.get(view.buffer)
                root = None if place is None else self._args[place]
                made[view] = (
                    tensor.detach() if root is None else root if view.is_whole else view.of(root)
                )
            return made[view]

        self._recording.outputs = mapped(outputs, Tensor, self.view_of)
        return mapped(outputs, Tensor, real), None if self.is_opaque else self._recording


def _is_repeatable(op: Any, args: tuple, results: list[Tensor]) -> bool:
    """Not if it brings a value to the host."""
    is_download = any(t.is_cpu for t in results) and any(t.is_cuda for t in leaves(args, Tensor))
    gives_numbers = not results and not schema_of(op).is_mutable
    return not (is_download or gives_numbers) and _UNREPEATABLE.isdisjoint(op.tags)
