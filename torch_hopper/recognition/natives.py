"""Which native functions, classes and objects neither act on the world nor ask about it."""

import re
from collections.abc import Callable
from types import (
    ClassMethodDescriptorType,
    CodeType,
    EllipsisType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .._torch_internals import DISPATCHING_MODULES
from .verdicts import Unsuitable

CONSTANTS = {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range}
CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, SDPBackend}
_PURE_PACKAGES = {
    *("builtins", "math", "itertools", "collections", "functools", "types", "typing"),
    *("_abc", "_collections", "_contextvars", "_functools", "_operator"),
}
_IMPURE = {
    *("print", "open", "input", "breakpoint", "exec", "eval", "__import__", "hash"),
    *("getattr", "hasattr", "setattr", "delattr", "globals", "locals", "vars", "dir"),
}
_OF_TORCH = re.compile(
    r"_has_torch_function\w*|_get_tracing_state|_is_tracing|is_(grad|autocast)_enabled"
    r"|get_(autocast|autocast_gpu|default)_dtype"
)
"""What they answer is a part of a call's signature."""
_CLASSES = {*Tensor.__bases__, type(Tensor), torch.Size, torch.finfo, torch.iinfo, *CONSTANTS}
_IMMUTABLE = 1 << 8
"""The flag of a class that Python code cannot have made."""


class _Fields(NamedTuple):
    first: None


_STATELESS = {
    *(object, GenericAlias, UnionType, type(_Fields.first), type(NotImplemented)),
    *(CodeType, GetSetDescriptorType, MemberDescriptorType),
    *(MethodDescriptorType, ClassMethodDescriptorType, re.Pattern),
}


def is_stateless(value: Any) -> bool:
    """PyTorch's ops count, and so do their namespaces."""
    if type(value) is WrapperDescriptorType:
        return "attr" not in value.__name__  # those take any name
    return type(value) in _STATELESS or type(value).__module__ in DISPATCHING_MODULES


def is_native(kind: type) -> bool:
    has_native_new = type(vars(kind).get("__new__")) is type(len)
    return has_native_new or bool(kind.__flags__ & _IMMUTABLE)


def check_class(kind: type) -> None:
    """Of a native one, whose instances the code may make."""
    is_pure = kind.__module__ in _PURE_PACKAGES or kind in _CLASSES
    if not is_pure:
        raise Unsuitable(f"it can reach the class {kind.__name__}")


def check_function(function: Callable) -> None:
    """A method is left to its object's check. A function of tensors is left to the mode."""
    name, home, owner = function.__name__, function.__module__, function.__self__  # type: ignore[attr-defined]
    if home is None and type(owner) is not ModuleType:
        return
    if {home, function.__qualname__.split(".")[0]} & DISPATCHING_MODULES:
        return
    if home.partition(".")[0] == "torch" and _OF_TORCH.fullmatch(name):
        return
    if home not in _PURE_PACKAGES or name in _IMPURE:
        raise Unsuitable(f"it can reach {name}")
