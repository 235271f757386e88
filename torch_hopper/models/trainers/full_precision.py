"""The calls that a trainer with fp32 weights makes outside its autocast.

TRL generates that way under PEFT, and evaluates before training beside a reference model. Our
attention and experts have no fp32 kernels, so these calls get those that the model had before.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..transformers.configs import earlier_implementations

_SET_ASIDE = "hopper_set_aside"


def allow_full_precision(model: nn.Module) -> None:
    outermost = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)
    if outermost is not None and outermost.dtype == torch.float32:
        outermost.base_model.register_forward_pre_hook(_set_aside, prepend=True)
        outermost.base_model.register_forward_hook(_take_up, always_call=True)


def _set_aside(backbone: Any, _: tuple) -> None:
    """Not with gradients, since a checkpoint would recompute with ours."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    if backbone.dtype == torch.float32 and not torch.is_autocast_enabled(backbone.device.type):
        changes = list(earlier_implementations(backbone))
        vars(backbone)[_SET_ASIDE] = [(x, name, getattr(x, name)) for x, name, _ in changes]
        for change in changes:
            setattr(*change)


def _take_up(backbone: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for change in vars(backbone).pop(_SET_ASIDE, ()):
            setattr(*change)
