"""Gives a module another `forward` by changing its class. It stays the same object."""

from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import nn

from ..recognition.verdicts import Unsuitable


@cache
def adopted(original: Any, mixin: Any) -> Any:
    """A subclass of both, which passes for `original`.

    Libraries know a module by its class, that class's name or its source file, as when they
    initialise weights. They also read the signature of a model's `forward`.
    """

    def reduce(self: Any) -> tuple:
        """Pickle cannot find a class that was made at run time, but it finds its parts."""
        return _blank, (original, mixin), self.__getstate__()

    members = {"__module__": original.__module__, "_original": original, "__reduce__": reduce}
    if getattr(mixin, "keeps_signature", False):
        members["forward"] = _with_signature_of(original, mixin)
    return type(original.__name__, (mixin, original), members)


def _with_signature_of(original: Any, mixin: Any) -> Callable:
    """It may outlive `restore`, inside a wrapper such as accelerate's for mixed precision."""

    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        function = mixin.forward if isinstance(self, mixin) else original.forward
        return function(self, *args, **keywords)

    # Dynamo limits the graphs of each code object, so every class has its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    return forward


def _blank(original: type, mixin: type) -> nn.Module:
    """Users' pickles name this function."""
    return object.__new__(adopted(original, mixin))


def check_forward(module: nn.Module) -> None:
    """accelerate's hooks wrap the method on the instance, and keep it as `_old_forward`."""
    replaced = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    if replaced is not None and getattr(replaced, "__func__", None) is not type(module).forward:
        raise Unsuitable("its forward has been replaced on the instance")


def change_class(module: Any, kind: Any) -> None:
    """After `check_forward`."""
    module.__class__ = kind
    if "_hf_hook" in vars(module):
        module._old_forward = MethodType(kind.forward, module)
    else:
        vars(module).pop("forward", None)


def adopt(module: Any, mixin: type) -> None:
    if not isinstance(module, mixin):
        change_class(module, adopted(module.__class__, mixin))


def add_attribute(module: nn.Module, name: str, value: Any) -> None:
    """`restore` removes it. Names that start with `hopper_` need no such note."""
    vars(module).update(
        {name: value, "hopper_added": (*vars(module).get("hopper_added", ()), name)}
    )
