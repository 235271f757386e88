"""Cuts the host time of repeated calls.

Checks, tile choices and kernel arguments depend only on a call's signature. So one launch is
traced into straight-line Python, which keeps the tensor operations and the kernel calls alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary
from torch.utils._pytree import tree_leaves, tree_map_only

ALIGNMENT = 16
"""In bytes: what TMA and vector accesses demand of addresses and strides."""
_METADATA = (int, torch.Size, tuple, torch.dtype, torch.device)
_ALLOCATORS = (Tensor.new_empty, torch.empty_like)


def signature_function(schema: torch.FunctionSchema) -> Callable[..., tuple]:
    """Takes an op's arguments, and returns all that its launch may depend on.

    It is generated, because a loop that asks each argument for its type costs more host time.
    """

    def tensor(x: str) -> str:
        misalignment = f"{x}.data_ptr() & {ALIGNMENT - 1}"
        return f"{x}.shape, {x}.stride(), {x}.dtype, {x}.get_device(), {misalignment}"

    state = "_C._cuda_getDevice()", "_C._get_deterministic_algorithms()"
    parameters, parts = [], [repr(schema.name), *state]
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        forms = {
            "Tensor": tensor(name),
            "Optional[Tensor]": f"None if {name} is None else ({tensor(name)})",
            "List[Tensor]": f"tuple([({tensor('_item')}) for _item in {name}])",
            "List[int]": f"None if {name} is None else tuple({name})",
        }
        parameters.append(f"{name}=None")
        parts.append(forms.get(kind, name))
    return eval(f"lambda {', '.join(parameters)}: ({', '.join(parts)})", {"_C": torch._C})


def run_kernel(kernel: Callable[..., None], *arguments: Any) -> None:
    """Calls it where a `Trace` can see."""
    if has_torch_function_unary(arguments[0]):
        return handle_torch_function(run_kernel, arguments[:1], kernel, *arguments)
    return kernel(*arguments)


class _Address(int):
    """Remembers its origin through additions. Other arithmetic may only test its alignment."""

    source: str

    @classmethod
    def of(cls, value: int, source: str) -> "_Address":
        address = cls(value)
        address.source = source
        return address

    def __add__(self, offset: int) -> "_Address":
        return _Address.of(int(self) + offset, f"{self.source} + {offset}")


class Trace(TorchFunctionMode):
    """Run a launch on `inputs` under this mode, and give its result to `finish`."""

    def __init__(self, args: Sequence[Any]) -> None:
        super().__init__()
        # Aliases, so that one tensor in two places gets two names.
        self.inputs = tree_map_only(Tensor, Tensor.detach, args)
        self.constants: dict[str, Any] = {}
        self._named: dict[int, tuple[Tensor, str]] = {}
        # By index, because the last arguments may be left out where they have their default.
        targets = enumerate(map(self._targets, self.inputs))
        self.lines = [f"{target} = args[{index}]" for index, target in targets if target != "_"]
        self._has_launched = self._is_opaque = False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if function is run_kernel:
            self._has_launched = True
            arguments = ", ".join(self._source(value, tvm_ffi.convert) for value in args[1:])
            self.lines.append(f"{self._constant(args[0])}({arguments})")
        elif name == "data_ptr":
            return _Address.of(result, f"{self._source(args[0])}.data_ptr()")
        elif function in _ALLOCATORS and result.is_cuda:
            # As in Inductor's code, which takes a third of the time.
            layout = tuple(result.shape), result.stride(), result.dtype
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            self._assign(result, allocate, layout, {})
        elif name == "__setitem__" or any(isinstance(x, Tensor) for x in tree_leaves(result)):
            if result is not args[0] or name.endswith("_"):
                self._assign(result, function, args, kwargs or {})
        elif not isinstance(result, _METADATA):
            self._is_opaque = True
        return result

    def finish(self, outputs: Any) -> Callable[[Sequence[Any]], Any] | None:
        """The launch as a function of its arguments, unless it depended on more."""
        self.lines.append(f"return {self._source(outputs)}")
        if self._is_opaque or not self._has_launched:
            return None
        exec("\n    ".join(["def replay(args):", *self.lines]), self.constants)
        return self.constants.pop("replay")

    def _assign(self, result: Any, function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        named = (f"{key}={self._source(value)}" for key, value in kwargs.items())
        arguments = ", ".join([*map(self._source, args), *named])
        self.lines.append(f"{self._targets(result)} = {self._constant(function)}({arguments})")

    def _targets(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._named.setdefault(id(value), (value, f"t{len(self._named)}"))[1]
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._targets, value))}]"
        return "_"

    def _source(self, value: Any, convert: Callable[[Any], Any] = lambda value: value) -> str:
        if isinstance(value, _Address):
            return value.source
        if isinstance(value, Tensor):
            if id(value) in self._named:
                return self._named[id(value)][1]
            self._is_opaque |= value.numel() > 0
            return self._constant(value)
        if any(isinstance(leaf, (Tensor, _Address)) for leaf in tree_leaves(value)):
            items = "".join(f"{self._source(item, convert)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._constant(convert(value) if isinstance(value, tuple) else value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name
