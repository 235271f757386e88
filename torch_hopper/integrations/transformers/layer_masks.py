"""Who decides what a query sees: the model's mask, or the layer's `is_causal`.

transformers' implementations differ, and we follow the one that ours has replaced.

    eager   only the mask decides
    sdpa    the layer decides where it gets no mask, as for a causal batch without padding
    flash   the layer decides, and the mask only pads
"""

import inspect

import torch
from torch import Tensor, nn

from ..._torch_internals import constant_result
from ...runtime.checks import refuse
from .hopper_mask import HopperMask, Sizes
from .model_files import first_supported_attention


def note_replaced_attention(model: nn.Module) -> None:
    """Call it before the model's attention is set to ours."""
    for module in model.modules():
        name = getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
        if "flash" in name or name in ("eager", "sdpa", "flex_attention"):
            kind = "flash" if "flash" in name else "sdpa" if name == "sdpa" else "eager"
            vars(module)["hopper_replaces"] = kind


def _replaced(module: nn.Module, has_mask: bool) -> str:
    """Without a note, it is transformers' default: sdpa, or else eager.

    But a model that supports flash attention may count on `is_causal` where it makes no mask.
    """
    if noted := getattr(module, "hopper_replaces", None):
        return noted
    supported = first_supported_attention(type(module).__module__)
    return "eager" if supported == "flash" and has_mask else supported


@constant_result
def _derives_is_causal(kind: type) -> bool:
    """Such a layer passes False beside any mask, also one that sdpa would not have got."""
    forwards = (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    codes = filter(None, (getattr(inspect.unwrap(x), "__code__", None) for x in forwards))
    return any("is_causal" in x.co_varnames[x.co_argcount + x.co_kwonlyargcount :] for x in codes)


def mask_of_layer(
    module: nn.Module,
    mask: HopperMask | Tensor | None,
    sizes: Sizes,
    is_causal: bool | None,
    window: int | None,
) -> HopperMask:
    is_denied = is_causal is False and isinstance(mask, HopperMask) and mask.causal
    if is_denied and _derives_is_causal(type(module)):
        is_causal = None
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if mask is None:
        return _without_mask(sizes, _replaced(module, has_mask=False), causal, window)
    if isinstance(mask, HopperMask):
        if mask.fits(sizes):
            agrees = mask.causal == causal or not mask.yields_under or sizes.queries == 1
            return mask if agrees else _overruled(mask, _replaced(module, has_mask=True))
        mask = mask.as_tensor()  # it was made for other sizes, and may broadcast
    if mask.dim() != 4:
        refuse("the shape of the attention mask", list(mask.shape), "of 4 dimensions")
    return HopperMask(sizes, bias=mask[..., : sizes.keys])


def _without_mask(sizes: Sizes, replaced: str, causal: bool, window: int | None) -> HopperMask:
    if causal and replaced == "flash":
        return HopperMask(sizes, causal=True, window_size=(window - 1 if window else -1, -1))
    if not causal or replaced == "eager" or sizes.queries == 1:
        return HopperMask(sizes)
    # sdpa aligns the first query with the first key.
    if sizes.queries <= sizes.keys:
        return HopperMask(sizes, causal=True, keys=sizes.queries)
    everything = torch.ones(sizes.queries, sizes.keys, dtype=torch.bool, device=sizes.device)
    return HopperMask(sizes, bias=everything.tril())


def _overruled(mask: HopperMask, replaced: str) -> HopperMask:
    """For a layer whose `is_causal` says the opposite of its mask."""
    if replaced not in mask.yields_under:
        return mask
    if replaced == "flash" or mask.bias is None or mask.has_only_ones():
        return mask.opposite()
    if mask.has_only_ones() is False:
        return mask
    bias = torch.where(mask.bias.all(), mask.opposite().visible(), mask.visible())
    return HopperMask(mask.sizes, keys=mask.keys, bias=bias)
