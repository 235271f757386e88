"""What a kernel consists of, and how a spec or a part finds its implementation."""

from importlib import import_module
from typing import Any, Generic, NamedTuple, TypeVar

from ...specs.base import Part, Spec, snake_case
from .dsl import TensorMap, Value, instruction

_Spec = TypeVar("_Spec", bound=Spec)
_KERNELS = __name__.rsplit(".", 2)[0]
Maps = dict[str, TensorMap]


class Launch(NamedTuple):
    grid: Value | tuple[Value, ...]
    threads: Value | tuple[Value, ...]
    shared_bytes: int = 0
    cluster: Value = None
    ctas_per_sm: int = 0
    """So many must fit, which limits a thread's registers."""
    max_threads: int = 0
    """Where `threads` is a run-time value."""


class Kernel(Generic[_Spec]):
    """Created once on the host and once on the device, each with its own traced arguments."""

    def __init__(self, spec: _Spec) -> None:
        self.spec = spec

    def tensor_maps(self) -> Maps:
        """On the host."""
        return {}

    def launch(self) -> Launch:
        """On the host."""
        raise NotImplementedError

    def run(self, maps: Maps) -> None:
        """On the device."""
        raise NotImplementedError


def kernel_class(spec: Spec) -> type[Kernel]:
    module, name = spec.kernel.split(":")
    return getattr(import_module(f"{_KERNELS}.{spec.family}.{module}"), name)


def part_class(part: Part, package: str) -> Any:
    """The class that has the part's name, in the module of `package` that has it too."""
    name = type(part).__name__
    return getattr(import_module(f"{package}.{snake_case(name)}"), name)


def await_earlier_kernels() -> None:
    """A kernel's start overlaps the end of the one before (programmatic dependent launch).

    Each warp must call this before it touches global memory. It lets the next kernel start too.
    """
    instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")


def release_later_kernels() -> None:
    """Lets the next kernel start even before `await_earlier_kernels`."""
    instruction("griddepcontrol.launch_dependents;")
