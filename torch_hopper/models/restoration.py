"""`restore`. It needs no list of what was done, so it also serves copies and pickles of a model.

A class that we gave names the one before it. Our attributes start with `hopper_`, or were set by
`add_attribute`. Our hooks are functions of this package.
"""

import sys
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from torch import nn

from .._torch_internals import remove_forward_hooks
from ..nn.adoption import change_class, check_forward
from ..nn.modules import LayerNorm, Linear, RMSNorm
from ..recognition.attributes import home_of
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import refuse
from ..runtime.kept_weights import drop_copies
from .linears import FusedLinear
from .logits import Head
from .trainers.trainer import is_trainer, models_of, restore_trainer

if TYPE_CHECKING:
    from transformers import Trainer

_HOMES = "torch_hopper.models.", "torch_hopper.migrations."
_PREFIXES = "hopper_", "_hopper_"


def restore(model: "nn.Module | Trainer") -> None:
    """Undoes `optimize` and `convert`: every module gets its old class and behaviour back.

    What you have changed since then stays, such as weights, settings, hooks, adapters and sharding.
    So do the modules of `torch_hopper.nn` that you built yourself.

    Args:
        model: is changed in place. It may be a trainer, or a copy or a pickle of a model.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256))
        >>> _ = torch_hopper.optimize(model)
        >>> torch_hopper.restore(model)
        >>> type(model[0]) is torch.nn.Linear
        True
    """
    if is_trainer(model):
        for member in models_of(model).values():
            undo(member)
        restore_trainer(model)
    elif isinstance(model, nn.Module):
        undo(model)
    else:
        refuse("model", f"a {type(model).__name__}", "a torch.nn.Module or a transformers.Trainer")


def is_optimized(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    has_note = any("hopper_implementations" in vars(module) for module in model.modules())
    return has_note or any(kind.__module__.startswith(_HOMES) for kind in kinds)


def has_transformers_models(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and any(
        isinstance(module, library.PreTrainedModel) for module in model.modules()
    )


def undo(model: nn.Module, may_stay: Collection[nn.Module] = ()) -> None:
    """Those in `may_stay` keep their class if a wrapper holds its `forward`."""
    classes = {}
    for name, module in model.named_modules():
        old = old_class(module)
        if old is type(module) or (module in may_stay and _is_wrapped(module)):
            continue
        if _is_wrapped(module) and not getattr(module, "keeps_signature", False):
            raise ValueError(
                f"torch_hopper: the forward of {name or 'the model'} was replaced after optimize,"
                " and may still call ours. Remove it with `del module.forward` first."
            )
        classes[module] = old
    drop_copies(model.parameters())
    if has_transformers_models(model):
        from .transformers import configs

        if not configs.join_implementations(model) and is_optimized(model):
            configs.choose_defaults(model)
    for module in model.modules():
        remove_forward_hooks(module, lambda hook: home_of(hook).startswith(_HOMES))
        vars(module).pop("marks_whole_rows", None)
        _remove_attributes(module, classes.get(module, type(module)))
    for module, old in classes.items():
        if _is_wrapped(module):
            module.__class__ = old
        else:
            change_class(module, old)


def _is_wrapped(module: nn.Module) -> bool:
    try:
        check_forward(module)
    except Unsuitable:
        return True
    return False


def _remove_attributes(module: nn.Module, old: type) -> None:
    state = vars(module)
    names = [*state.pop("hopper_added", ())]
    if old is not type(module) or "config" in state:
        names += [name for name in state if name.startswith(_PREFIXES)]
    if isinstance(module, Linear):
        names += ["defers"] if issubclass(old, Linear) else ["defers", "fp8_recipe"]
    for name in names:
        state.pop(name, None)


def old_class(module: nn.Module) -> type:
    # No class of PyTorch's has a norm's offset.
    has_offset = isinstance(module, RMSNorm) and bool(module.weight_offset)
    is_converted = vars(module).get("is_converted", not has_offset)
    return _without_us(type(module), is_converted)


def _without_us(kind: Any, is_converted: bool) -> type:
    if kind in (FusedLinear, Head):
        kind = Linear
    if kind in (Linear, RMSNorm, LayerNorm):
        return kind._original if is_converted else kind
    if "_original" in vars(kind):
        return _without_us(kind._original, is_converted)
    # FSDP2 and parametrisations derive a class from whichever they find.
    home = sys.modules.get(kind.__module__)
    if "." in kind.__qualname__ or getattr(home, kind.__name__, None) is kind:
        return kind
    bases = tuple(_without_us(base, is_converted) for base in kind.__bases__)
    return kind if bases == kind.__bases__ else _rebased(kind, bases, tuple(vars(kind)))


@lru_cache(maxsize=256)
def _rebased(kind: Any, bases: tuple[type, ...], names: tuple[str, ...]) -> type:
    """Layers that share a class still do, and so share their compiled graph."""
    members = {name: vars(kind)[name] for name in names if name not in ("__dict__", "__weakref__")}
    # A base may wrap the `forward` of each subclass. It does so again, around the old one.
    if getattr(members.get("forward"), "__wrapped__", None) is super(kind, kind).forward:
        del members["forward"]
    return type(kind)(kind.__name__, bases, members)
