"""What an op states about itself, for PyTorch's features to read."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, ClassVar

import torch

from .._torch_internals import schema_of
from .autocast import Autocast, register_autocast
from .batching import register_batching
from .sharding import Sharding

LIBRARY = torch.library.Library("hopper", "DEF")


class Checkpoint(Enum):
    """What selective checkpointing should do with an op's outputs."""

    RECOMPUTE = auto()
    SAVE = auto()
    """Arithmetic bounds the op, and not memory."""
    SAVE_ATTENTION = auto()
    """As `SAVE`, and the outputs are so small beside the work that they are the first to save."""


class Op:
    """A subclass that names a `schema` is registered as that op, with what it states below."""

    registered: ClassVar[list[type["Op"]]] = []
    op: ClassVar[Any]
    record: ClassVar[Callable[..., Any]]
    """Runs the op under a node of the autograd graph. Registering its gradient sets this."""

    autocast: ClassVar[Autocast | None] = None
    batched_as_rows: ClassVar[tuple[str, ...]] = ()
    """Arguments that take any leading dimensions, so that `vmap` over just these is one call."""
    checkpoint: ClassVar[Checkpoint] = Checkpoint.RECOMPUTE

    def __init_subclass__(cls, schema: str = "") -> None:
        if not schema:
            return
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        cls.op = getattr(torch.ops.hopper, name).default
        Op.registered.append(cls)
        if cls.autocast:
            register_autocast(cls, cls.autocast, LIBRARY)
        if not schema_of(cls.op).is_mutable:
            register_batching(cls.op, cls.batched_as_rows, LIBRARY)

    def flops(self) -> int:
        """Of this call. By `FlopCounterMode`'s conventions only products count, masked or not."""
        raise NotImplementedError

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        """For DTensors. `given` has the arguments by name. A tensor has shape, ndim and dtype."""
        raise NotImplementedError

    @staticmethod
    def with_method(name: str) -> list[Any]:
        """The ops that have their own `flops` or `sharding`."""
        return [
            op
            for op in Op.registered
            if any(name in vars(base) for base in op.__mro__ if base is not Op)
        ]


class Composite(Op):
    """An op that is a Python function of other ops, which bring their gradients and FLOPs."""

    decompose: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, schema: str) -> None:
        super().__init_subclass__(schema)
        LIBRARY.impl(cls.op, cls.decompose, "CompositeImplicitAutograd")
