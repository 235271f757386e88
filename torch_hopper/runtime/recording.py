"""What a launch did, as data: its buffers, and the kernels and PyTorch ops that used them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..specs.base import Spec


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor. Offsets count from that tensor's first element."""

    layout: Layout
    size: int
    """In bytes."""
    start: int
    """Where that element lay in its storage, in bytes."""
    is_empty: bool = False
    """Whether it was only allocated, and is neither an input nor an op's result."""


@dataclass(frozen=True)
class View:
    """A tensor of a recording."""

    buffer: Buffer
    layout: Layout
    offset: int = 0
    """In bytes."""

    @property
    def is_whole(self) -> bool:
        return not self.offset and self.layout == self.buffer.layout

    def of(self, root: Tensor) -> Tensor:
        """The same view of the tensor that now stands for the buffer."""
        shape, strides, dtype = self.layout
        offset = (root.storage_offset() * root.itemsize + self.offset) // dtype.itemsize
        if dtype == root.dtype:
            return root.as_strided(shape, strides, offset)
        return root.new_empty(0, dtype=dtype).set_(root.untyped_storage(), offset, shape, strides)


class Relocation(NamedTuple):
    """An address among a kernel's arguments."""

    argument: int
    entry: int
    """Of a table, or -1."""
    buffer: Buffer | None
    """None for a tile counter."""
    offset: int


class KernelLaunch(NamedTuple):
    spec: Spec
    kernel: Callable[..., None]
    arguments: list[Any]
    relocations: list[Relocation]


class TorchOp(NamedTuple):
    """Its tensors are `View`s."""

    op: Callable[..., Any]
    args: tuple
    options: dict[str, Any]
    views: list[View]
    """All that it is given."""
    results: list[Buffer | None]
    """Each of its tensors that has new memory."""


@dataclass
class Recording:
    device: torch.device
    inputs: dict[Buffer, int] = field(default_factory=dict)
    """The place of each among the arguments."""
    events: list[KernelLaunch | TorchOp] = field(default_factory=list)
    outputs: Any = None
    """Views, in tuples and lists."""


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """As `tree_map_only` on tuples and lists, in a tenth of its time."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list):
        return [mapped(item, kind, change) for item in value]
    if isinstance(value, tuple):
        return tuple([mapped(item, kind, change) for item in value])
    return value


def leaves(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    mapped(value, kind, found.append)
    return found
