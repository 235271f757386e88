"""All that a block's Python can learn of a call without reading a tensor's values."""

from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from ..graphs.attention import is_wanted
from ..recognition.natives import is_native
from ..recognition.verdicts import Unsuitable

_UNAMBIGUOUS = {type(None), int, str, torch.dtype, torch.device}
"""No value of another type equals one of these."""
_DEEPEST = 6
_MOST_BESIDE_OBJECTS = 16
"""More tensors are those of a cache, whose sizes would be new at every step."""
_layout = attrgetter("__class__", "shape", "dtype", "device", "requires_grad")


class Arguments:
    """Their tensors, and a `key` that is equal for arguments that differ only in those."""

    def __init__(self, *values: Any) -> None:
        self.tensors: list[Tensor] = []
        self.reached: list[Any] = []
        """The classes of their objects, and members of enums. These are left to a survey."""
        self._objects: list[Any] = []
        self.key = self._key(values, _DEEPEST)
        if self.reached and len(self.tensors) > _MOST_BESIDE_OBJECTS:
            raise Unsuitable("it takes a cache")

    def is_same(self, other: "Arguments") -> bool:
        parts = (x.tensors + x._objects for x in (self, other))
        return self.key == other.key and all(map(is_, *parts))

    def identities(self, numbers: dict[int, int]) -> tuple:
        """Which of their objects are those that a survey has numbered, or come twice."""
        keys = list(map(id, self._objects))
        return *map(numbers.get, keys), *map(keys.index, keys)

    def _key(self, values: Iterable[Any], depth: int) -> tuple:
        if not depth:
            raise Unsuitable("its arguments are nested too deeply")
        keys: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _UNAMBIGUOUS:
                keys += (value,)
            elif kind is Tensor or kind is nn.Parameter:
                self.tensors += (value,)
                keys += (Tensor,)
            elif kind is bool or kind is torch.Size:
                keys += ((kind, value),)
            elif kind is float:
                keys += ((kind, value.hex()),)  # -0.0 equals 0.0
            elif kind is tuple:
                keys += ((kind, self._key(value, depth - 1)),)
            else:
                self._objects += (value,)
                keys += ((kind, self._key_of_object(value, depth)),)
        return tuple(keys)

    def _key_of_object(self, value: Any, depth: int) -> Any:
        if (kind := type(value)) is dict:
            return self._key(chain(value, value.values()), depth - 1)
        if kind is list:
            return self._key(value, depth - 1)
        if issubclass(kind, Enum):
            self.reached += (value,)
            return value
        natives = {base for base in kind.__mro__[:-1] if is_native(base)}
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if has_slots or not natives <= {tuple} or issubclass(kind, nn.Module):
            raise Unsuitable(f"it takes a {kind.__name__}")
        self.reached += (kind,)
        items = (*value,) if natives else None
        return self._key((items, getattr(value, "__dict__", None)), depth)


def modes() -> tuple | None:
    """None under a function mode that might do anything."""
    devices = (*map(internals.default_device, internals.function_modes()),)
    if None in devices:
        return None
    return (
        *(torch.is_grad_enabled(), torch.get_default_dtype(), is_wanted(), devices),
        *(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        *(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
    )


def layouts(tensors: Sequence[Any], names: set[str]) -> tuple | None:
    """With those that share memory. None if one is not dense, or has any of these attributes."""
    try:
        with internals.without_function_modes():
            storages = list(map(Tensor.untyped_storage, tensors))
            found = *map(_layout, tensors), *map(Tensor.stride, tensors)
            if len({*map(id, storages)}) < len(tensors):
                found += (*_sharing(tensors, storages),)
    except (RuntimeError, TypeError):
        return None
    return found if names.isdisjoint(chain.from_iterable(map(vars, tensors))) else None


def _sharing(tensors: Sequence[Tensor], storages: list[Any]) -> Iterable[tuple]:
    same, alias = dict[int, int](), dict[int, int]()
    for at, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
        first = alias.setdefault(id(storage), at)
        yield same.setdefault(id(tensor), at), first, tensor.data_ptr() - tensors[first].data_ptr()
