"""Blocks of group norms and convolutions, as in diffusion's U-Nets and autoencoders."""

from contextlib import suppress
from typing import Any

from torch import nn

from ..nn.adoption import adopt, adopted, change_class, check_forward
from ..nn.image_layers import ImageLayer, is_image_layer, suits_kernels
from ..recognition.verdicts import Unsuitable
from .any_block import FusedBlock, unfused_modules
from .walk import Walk


def _is_block(module: nn.Module, free: set[nn.Module], others: set[nn.Module]) -> bool:
    """It may hold one of the `others`, as an autoencoder does its attention, but no stack."""
    parts = set(module.modules())
    has_both = any(isinstance(x, nn.GroupNorm) for x in parts) and any(map(suits_kernels, parts))
    has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return has_both and has_forward and parts <= free and len(parts & others) <= 1


def fuse_image_blocks(walk: Walk) -> None:
    """The outermost changes the layout least often. Those in it serve under a checkpoint."""
    free, report = unfused_modules(walk), walk.report
    others = {walk.modules[name] for name in report.blocks}
    has_norms = any(isinstance(module, nn.GroupNorm) for module in free)
    for name, module in walk.modules.items():
        if isinstance(module, ImageLayer) and not report.is_in_block(name):
            layer: Any = module  # as a block of its own, it is ours under a compiler too
            change_class(layer, adopted(layer._original, FusedBlock))
        elif has_norms and _is_block(module, free, others):
            with suppress(Unsuitable):
                check_forward(module)
                adopt(module, FusedBlock)
                if not report.is_in_block(name):
                    _note_block(walk, name)


def _note_block(walk: Walk, block: str) -> None:
    parts = dict(walk.modules[block].named_modules(prefix=block))
    walk.report.blocks = [*(name for name in walk.report.blocks if name not in parts), block]
    for name, layer in parts.items():
        if is_image_layer(layer) and (isinstance(layer, nn.GroupNorm) or suits_kernels(layer)):
            walk.report.skipped.pop(name, None)
            walk.report.fused[name] = "norm" if isinstance(layer, nn.GroupNorm) else "convolution"
