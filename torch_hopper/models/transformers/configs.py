"""An optimised model's configuration.

Models that were built from one configuration share it, and it names their implementations of
attention and experts. So an optimised model gets a view: an object with the very same `__dict__`,
which keeps only those two settings apart. A copy of the model has plain configurations again, so
each module also notes what its configurations named before.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ...integrations.transformers import NAME
from ...integrations.transformers.model_files import default_attention
from ...recognition.guards import Guard

_IMPLEMENTATIONS = "_attn_implementation_internal", "_experts_implementation_internal"
_NOTE = "hopper_implementations"


def configs_in(owner: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Those of a module and the nested ones, each with the names that lead to it."""
    for name in [name for name, x in vars(owner).items() if isinstance(x, PreTrainedConfig)]:
        yield (name,), (config := getattr(owner, name))
        yield from (((name, *path), nested) for path, nested in configs_in(config))


def _implementations(config: Any) -> list[str | None]:
    return [getattr(config, name, None) for name in _IMPLEMENTATIONS]


def separate_implementations(model: nn.Module) -> None:
    views: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = view_of(value, views)
        if before := {path: _implementations(config) for path, config in configs_in(module)}:
            vars(module)[_NOTE] = before


def join_implementations(model: nn.Module) -> bool:
    """Undoes `separate_implementations`, and tells whether it found that function's notes."""
    for module in model.modules():
        before = vars(module).get(_NOTE, {})
        for path, config in configs_in(module):
            plain = getattr(config, "_plain", config)
            for name, old in zip(_IMPLEMENTATIONS, before.get(path, ()), strict=False):
                if (chosen := getattr(config, name, None)) not in (NAME, old):  # by the user
                    setattr(plain, name, chosen)
                elif getattr(plain, name, None) == NAME:
                    setattr(plain, name, old)
            if len(path) == 1:
                vars(module)[path[0]] = plain
    return any(_NOTE in vars(module) for module in model.modules())


def earlier_implementations(module: nn.Module) -> Iterator[tuple[Any, str, str | None]]:
    """Each setting that names us, as a configuration and a name, with what would run without us."""
    for path, config in configs_in(module):
        before = vars(module).get(_NOTE, {}).get(path, (NAME, NAME))
        for name, old, default in zip(_IMPLEMENTATIONS, before, _defaults(module), strict=True):
            if getattr(config, name, None) == NAME:
                yield config, name, default if old == NAME else old


def _defaults(module: nn.Module) -> tuple[str, str]:
    return default_attention(module), "grouped_mm"


def choose_defaults(model: nn.Module) -> None:
    """Wherever a configuration names us. Inner modules know best what they support."""
    for module in reversed(list(model.modules())):
        for _, config in configs_in(module):
            for name, default in zip(_IMPLEMENTATIONS, _defaults(module), strict=True):
                if getattr(config, name, None) == NAME:
                    setattr(config, name, default)


def view_of(config: Any, views: dict[int, Any]) -> Any:
    """`views` has those made so far, by the id of their configuration."""
    if id(config) not in views:
        nested = tuple(name for name, x in vars(config).items() if isinstance(x, PreTrainedConfig))
        kind = vars(type(config)).get("_viewed", type(config))
        view: Any = object.__new__(_view_class(kind, nested))
        views[id(config)] = config, view
        apart = {name: getattr(config, name, None) for name in _IMPLEMENTATIONS}
        apart |= {name: view_of(getattr(config, name), views) for name in nested}
        object.__setattr__(view, "_apart", apart)
        object.__setattr__(view, "_plain", getattr(config, "_plain", config))
        object.__setattr__(view, "__dict__", vars(config))
    return views[id(config)][1]


def attention_of(config: Any, guard: Guard) -> str | None:
    """The name of its implementation. A config's `__getattribute__` takes microseconds."""
    return guard.entry(getattr(config, "_apart", vars(config)), _IMPLEMENTATIONS[0])


def _kept_apart(name: str) -> property:
    def write(view: Any, value: Any) -> None:
        view._apart[name] = value
        if name not in _IMPLEMENTATIONS:  # a nested configuration, which must still be saved
            vars(view)[name] = value

    return property(lambda view: view._apart[name], write)


class _ViewType(type):
    """transformers looks models and tokenizers up by the class of their config."""

    _viewed: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._viewed

    def __hash__(cls) -> int:
        return hash(cls._viewed)


@cache
def _view_class(kind: Any, nested: tuple[str, ...]) -> type:
    """It passes for `kind`. New instances, copies and pickles are plain ones of `kind`."""

    def reduce(view: Any, protocol: int) -> tuple:
        return object.__new__, (kind,), vars(view) | view._apart

    members = {"__module__": kind.__module__, "__slots__": ("_apart", "_plain"), "_viewed": kind}
    metaclass = type(type(kind).__name__, (_ViewType, type(kind)), {})
    view_class: Any = metaclass(kind.__name__, (kind,), members)
    # Only now, as transformers makes a dataclass of every subclass.
    view_class.__new__ = lambda _, *args, **keywords: kind(*args, **keywords)
    view_class.__reduce_ex__, view_class.__eq__ = reduce, PreTrainedConfig.__eq__
    for name in (*_IMPLEMENTATIONS, *nested):
        setattr(view_class, name, _kept_apart(name))
    return view_class
