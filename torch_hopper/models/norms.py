"""The norms inside a fused block."""

from typing import Any, NamedTuple

from ..blocks.norm import AnyNorm, Norm
from ..nn.adopted_norms import AdoptedNorm, NormSettings, norm_settings
from ..nn.modules import LayerNorm, RMSNorm, has_stock_code
from ..recognition.attributes import original_class, runs_as_recognised
from ..recognition.guards import Guard
from .parameters import Fetch, guard_places, is_taken


class Description(NamedTuple):
    """A child in the place of a norm, as it is now."""

    module: Any
    settings: NormSettings | None
    """None if `module` must be called."""


def describe(module: Any, guard: Guard) -> Description:
    kind = guard.kind(module)
    if not (issubclass(kind, RMSNorm | LayerNorm) and runs_as_recognised(module, guard)):
        return Description(module, None)
    guard_places(module, guard, "weight", "bias")
    if issubclass(kind, AdoptedNorm):
        return Description(module, norm_settings(module, guard))
    eps, is_centred = guard.read(module, "eps"), issubclass(kind, LayerNorm)
    is_usual = len(guard.read(module, "normalized_shape")) == 1 and isinstance(eps, int | float)
    if not (is_usual and has_stock_code(original_class(module), guard)):
        return Description(module, None)
    offset = 0.0 if is_centred else guard.read(module, "weight_offset")
    return Description(module, NormSettings(is_centred, eps, offset, is_centred))


def block_of(norm: Description, fetch: Fetch = getattr) -> AnyNorm:
    """The module itself, if it must be called."""
    module, settings = norm
    weight = None if settings is None else fetch(module, "weight")
    if settings is None or weight is None or not is_taken(weight):
        return module
    bias = fetch(module, "bias") if settings.has_bias else None
    return Norm(weight, bias, settings.is_centred, settings.eps, settings.weight_offset)
