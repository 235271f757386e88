"""What a family of kernels states about itself, as `FAMILY` in its folder's `family.py`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

from .base import Part, Spec


@dataclass(frozen=True)
class Family:
    modules: Sequence[ModuleType]
    """Those that declare its specs and parts."""
    core: Callable[[], Iterable[Spec]] = list
    """What common models need of it. Like the functions below, it may leave out variants."""
    rest: Callable[[], Iterable[Spec]] = list
    """What the set `all` adds: each option, layout and dtype, but not each combination."""
    forecast: Callable[[Spec], Iterable[Spec]] = lambda _: ()
    """What a program likely needs of it after this kernel, which may be of any family."""
    at_other_sizes: Callable[[Sequence[Spec]], Iterable[Spec]] = lambda _: ()
    """What a run that recorded these kernels may need of it, beyond their variants."""
    borrowed: Sequence[str] = ()
    """The sources of other families that its kernels import, such as "specs/gemm/parts"."""

    @property
    def spec_types(self) -> dict[str, type[Spec]]:
        """By their kind."""
        return {x.kind: x for x in self._declared() if issubclass(x, Spec) and "kind" in vars(x)}

    @property
    def part_types(self) -> dict[str, type[Part]]:
        """By their name."""
        return {x.__name__: x for x in self._declared() if not issubclass(x, Spec)}

    def _declared(self) -> list[type[Part]]:
        members = (value for module in self.modules for value in vars(module).values())
        classes = (value for value in members if isinstance(value, type))
        return [x for x in classes if issubclass(x, Part) and not vars(x).get("is_abstract")]
