"""A vision tower's attention, which takes its images one by one unless it runs flash attention."""

import inspect
from typing import Any

from torch import nn
from transformers import AttentionInterface

from ...integrations.transformers.attention import NAME, attention_forward
from ...recognition.attributes import original_class

_AS_FLASH = f"{NAME}_flash"
"""transformers knows flash attention by that word in its name."""
AttentionInterface.register(_AS_FLASH, attention_forward)


def can_pack(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(original_class(module).forward), "__code__", None)
    asks = code is not None and "is_flash_attention_requested" in code.co_names
    return asks and "cu_seqlens" in code.co_varnames and "config" in vars(module)  # type: ignore[union-attr]


class _AsFlash:
    _attn_implementation = _AS_FLASH

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class PackedImages(nn.Module):
    """Its `forward` finds flash attention in its configuration, and so makes one packed call."""

    keeps_signature = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        config = self.config
        if config._attn_implementation != NAME:
            return super().forward(*args, **keywords)
        self.config: Any = _AsFlash(config)
        try:
            return super().forward(*args, **keywords)
        finally:
            self.config = config
