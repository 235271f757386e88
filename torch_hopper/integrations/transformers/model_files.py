"""What a model's source file tells about its attention calls."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel


@torch.compiler.assume_constant_result
def eager_keywords(model_file: str) -> tuple[str, ...]:
    """The arguments that the model's own eager attention acts on."""
    return _parameters(getattr(sys.modules.get(model_file), "eager_attention_forward", None))


@torch.compiler.assume_constant_result
def first_supported_attention(model_file: str) -> str:
    """The first of "sdpa", "flash" and "eager" that the file's models support."""
    return _first_supported(model_file)


def default_attention(module: torch.nn.Module) -> str:
    """What transformers runs unless it is told otherwise."""
    return "sdpa" if _first_supported(type(module).__module__) == "sdpa" else "eager"


# Dynamo would trace through a cache on the functions above.
@cache
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters) if function else ()


@cache
def _first_supported(model_file: str) -> str:
    members = getattr(sys.modules.get(model_file), "__dict__", {}).values()
    classes = [m for m in members if isinstance(m, type) and m.__module__ == model_file]
    models = [kind for kind in classes if issubclass(kind, PreTrainedModel)]
    if not models or any(model._supports_sdpa for model in models):
        return "sdpa"
    return "flash" if any(model._supports_flash_attn for model in models) else "eager"
