"""Keeps a module's description for as long as all that it relied on stays the same.

A description is made of named tuples, tuples, constants and the module's descendants. It holds no
parameter, since those may be swapped between any two calls, and not the module itself.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from .._torch_internals import Tracing, children_of, skipped_by_dynamo, while_tracing
from .guards import Check, Guard, description_of
from .recognise import isolated

Description = TypeVar("Description")
Derived = TypeVar("Derived")
Describe = Callable[[Any, Guard], Description]
_KEY = "_hopper_bindings"
_KEPT = 4
"""Enough to switch between training and evaluation, with adapters and without, at no cost."""


class _Binding:
    def __init__(self, module: nn.Module, describe: Describe) -> None:
        guard = Guard()
        guard.children(module)  # a shallow copy with other children must not match
        self.description = description_of(module, describe, guard)
        self.check = Check(guard, module)
        self.names = {x: name for name, x in module.named_modules() if x is not module}
        self.derived: tuple = ()
        self.places = {*guard.places, *guard.attributes, *guard.entries}
        self.places |= {(container, None) for container in (*guard.contents, *guard.keys)}

    @cached_property
    def frozen(self) -> Any:
        """With paths in place of modules, so that it is equal for equal layers."""
        return _frozen(self.description, self.names)

    @cached_property
    def text(self) -> str:
        return repr(self.frozen)


class _Bindings(list):
    def __reduce__(self) -> tuple:
        """A copy or a pickle of the module is recognised anew."""
        return tuple, ()


def bound(module: nn.Module, describe: Describe[Description]) -> Description | None:
    """What `describe(module, guard)` would give now. It must read everything through the guard.

    None if that raises `Unsuitable`, or if a graph that is being traced has changed the module.
    """
    if torch.compiler.is_dynamo_compiling():
        frozen = None
        while_tracing()(_freeze)
        return _thawed(frozen, module)
    return binding_of(module, describe).description


def bound_with(
    module: nn.Module, describe: Describe[Description], derive: Callable[[Description], Derived]
) -> tuple[Description | None, Derived | None]:
    """`bound`, and outside a graph what `derive` makes of that description, once."""
    if torch.compiler.is_compiling():
        return bound(module, describe), None
    binding = binding_of(module, describe)
    if not binding.derived:
        binding.derived = (derive(binding.description),)
    return binding.description, binding.derived[0]


@skipped_by_dynamo
def binding_of(module: nn.Module, describe: Describe) -> _Binding:
    bindings = module.__dict__.get(_KEY, ())
    if bindings and bindings[0].check.holds(module):
        return bindings[0]
    for binding in bindings[1:]:
        if binding.check.holds(module):
            vars(module)[_KEY] = _Bindings([binding, *(x for x in bindings if x is not binding)])
            return binding
    return isolated(_bind, module, describe)


def _bind(module: nn.Module, describe: Describe) -> _Binding:
    binding, earlier = _Binding(module, describe), vars(module).get(_KEY, ())
    if not earlier or earlier[0].names != binding.names:  # they would keep removed modules alive
        earlier = ()
        for descendant in binding.names:
            vars(descendant).pop(_KEY, None)
    vars(module)[_KEY] = _Bindings([binding, *earlier][:_KEPT])
    return binding


def _freeze(context: Any) -> None:
    """Dynamo runs this untraced, in the frame of `bound`. It adds our guard to the graph's."""
    frame = Tracing(context)
    module, describe = frame.value_of("module"), frame.value_of("describe")
    if frame.is_input("module"):
        binding = binding_of(module, describe)
        if binding.places.isdisjoint(frame.pending_writes()):
            frame.guard("module", lambda x: binding_of(x, describe).text, binding.text)
            frame.assign("frozen", binding.frozen)


def _frozen(value: Any, names: dict[nn.Module, str]) -> Any:
    if isinstance(value, nn.Module):
        return ("module", *names[value].split("."))
    if not isinstance(value, tuple):
        return value
    kind = "tuple" if type(value) is tuple else type(value)
    return (kind, *[_frozen(part, names) for part in value])


def _thawed(frozen: Any, module: nn.Module) -> Any:
    if not isinstance(frozen, tuple):
        return frozen
    kind, *parts = frozen
    if isinstance(kind, str) and kind == "module":
        for name in parts:
            module = children_of(module)[name]
        return module
    parts = [_thawed(part, module) if isinstance(part, tuple) else part for part in parts]
    return tuple(parts) if isinstance(kind, str) else kind(*parts)
