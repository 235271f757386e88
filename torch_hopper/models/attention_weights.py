"""transformers' older layers return their attention's weights, also where none are wanted."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch_internals import has_hooks
from ..recognition.attributes import home_of, original_class
from ..runtime.pending import Pending

_FLAG = "output_attentions"


def place_of_flag(block: nn.Module) -> int | None:
    """Among the arguments of its `forward`. None unless transformers defines that one."""
    forward = inspect.unwrap(original_class(block).forward)
    if not home_of(forward).startswith("transformers."):
        return None
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index(_FLAG) if _FLAG in names else None


def are_unwanted(block: nn.Module, place: int, args: tuple, keywords: dict[str, Any]) -> bool:
    """The caller has said so, and no hook would get them."""
    flag = args[place] if place < len(args) else keywords.get(_FLAG, True)
    return (flag is False or flag is None) and not has_hooks(block)


def without_weights(forward: Callable, /, *args: Any, **keywords: Any) -> Any:
    """None takes their place, as under transformers' own SDPA. `fmha` can then stand in."""
    result = forward(*args, **keywords)
    if type(result) is not tuple:
        return result
    return tuple([None if type(x) is Pending and x.hopper_is_softmax else x for x in result])
