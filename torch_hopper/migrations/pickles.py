"""Lets pickles find the modules and names that release c854ed2 stored in optimised models.

Their plans are dropped, since each block is recognised anew at its first call. transformers is
imported only when a pickle names something that needs it.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..nn import conversion
from ..nn.adopted_norms import AdoptedLayerNorm, AdoptedRMSNorm
from ..nn.adoption import adopted

_PACKAGE = "torch_hopper.integrations.optimizing"
_NEW_HOMES = {
    "walk": "walk",
    "linears": "linears",
    "logits": "logits",
    "mlp": "mlp",
    "attention": "transformers.attention",
    "decoder_layer": "transformers.decoder_layer",
    "models": "transformers.language_model",
}


def _current(name: str) -> Any:
    return import_module(f"torch_hopper.models.{name}")


class _Dropped:
    """Whatever was stored as one of these loads as None."""

    def __new__(cls, *fields: Any) -> Any:
        return None


def _describe_tables(model: nn.Module) -> None:
    """The plans held what attention knew of RoPE's tables."""
    fused, tables = _current("transformers.attention"), _current("transformers.rope_tables")
    for decoder in model.modules():
        rotary = getattr(decoder, "rotary_emb", None)
        if isinstance(rotary, nn.Module) and not isinstance(rotary, tables.MarkedRotary):
            found = [x for x in decoder.modules() if isinstance(x, fused.FusedAttention)]
            tables.describe_tables(rotary, found)


def mark_whole_rows(model: Any, args: tuple, keywords: dict[str, Any]) -> Any:
    """A decoder's hook. Where no language model holds the decoder, it is all that runs of ours."""
    from ..models.transformers import whole_rows

    if not torch.compiler.is_compiling() and vars(model).get("marks_whole_rows") is True:
        _describe_tables(model)
        model.marks_whole_rows = "since it was loaded"
    return whole_rows.mark_whole_rows(model, args, keywords)


@cache
def _language_model() -> type:
    mixin = _current(_NEW_HOMES["models"]).LanguageModel

    def finish_loading(model: Any, state: dict[str, Any]) -> None:
        model.__class__ = adopted(model._original, mixin)
        model.__setstate__(state)
        _describe_tables(model)

    return type(mixin.__name__, (mixin,), {"__setstate__": finish_loading})


def _finder(home: str) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name.startswith("_"):  # tools look for such names in all loaded modules
            raise AttributeError(name)
        if name in ("Plan", "Turning", "Branch"):
            return _Dropped
        if name == "mark_whole_rows":
            return mark_whole_rows
        if name == "LanguageModel":
            return _language_model()
        if name.startswith("Fused") or name in ("Head", "OptimizationReport"):
            return getattr(_current(home), name)
        raise AttributeError(name)

    return find


def _blank_norm(original: Any) -> nn.Module:
    return object.__new__(adopted(original, AdoptedRMSNorm))


def install() -> None:
    sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    for name, home in _NEW_HOMES.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
        vars(module)["__getattr__"] = _finder(home)
    vars(conversion).update(
        _AdoptedRMSNorm=AdoptedRMSNorm, _AdoptedLayerNorm=AdoptedLayerNorm, _blank_norm=_blank_norm
    )
