"""An optimised model's configuration."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def own_configs(model: nn.Module) -> None:
    """Models that were built from one configuration share it, and it names the implementations."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
