"""Convolutions and group norms. The rules of `graphs/images.py` decide in each call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..blocks import images
from ..graphs.deferral import run_deferred
from ..recognition.verdicts import Unsuitable
from .adoption import adopt

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_REMEDY = "call model.to(memory_format=torch.channels_last) first"


class ImageLayer(nn.Module):
    """Its own `forward` runs. A compiler has layouts and fusions of its own, and gets PyTorch's."""

    keeps_signature = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **keywords)
        return run_deferred(type(self), super().forward, args, keywords)


def is_image_layer(module: nn.Module) -> bool:
    """The short convolution of a token mixer is none."""
    is_short = isinstance(module, nn.Conv1d) and module.groups > 1
    return isinstance(module, (*CONVOLUTIONS, nn.GroupNorm)) and not is_short


def has_channels_last(module: nn.Module) -> bool:
    weight = next(module.parameters(), None) if isinstance(module, CONVOLUTIONS) else None
    return (
        isinstance(weight, Tensor)
        and not nn.parameter.is_lazy(weight)
        and images.has_channels_last(weight)
    )


def _weight_shape(conv: Any) -> tuple[int, ...]:
    return conv.out_channels, conv.in_channels, *conv.kernel_size


def _is_patch_embedding(conv: Any) -> bool:
    padding = [conv.padding == "same"] if isinstance(conv.padding, str) else conv.padding
    return images.is_patch_embedding(_weight_shape(conv), conv.stride, padding)


def suits_kernels(conv: Any) -> bool:
    is_plain = isinstance(conv, CONVOLUTIONS) and conv.groups == 1
    return is_plain and (_is_patch_embedding(conv) or images.fills_blocks(_weight_shape(conv)))


def _check_faster(layer: Any, is_model_channels_last: bool) -> None:
    """That we are faster even though its result must then have PyTorch's layout."""
    if isinstance(layer, nn.GroupNorm):
        if not is_model_channels_last:
            raise Unsuitable(f"its images have their channels first; {_REMEDY}")
    elif not suits_kernels(layer):
        raise Unsuitable("cuDNN is faster with groups, or with so few channels")
    elif _is_patch_embedding(layer):
        return
    elif isinstance(layer, nn.Conv1d):
        raise Unsuitable("its result must have its channels first, where cuDNN is as fast")
    elif layer.bias is None and isinstance(layer, nn.Conv2d):
        raise Unsuitable("without a bias, cuDNN is as fast")
    elif not has_channels_last(layer):
        raise Unsuitable(f"its images have their channels first; {_REMEDY}")


def adopt_if_faster(layer: nn.Module, is_model_channels_last: bool) -> None:
    _check_faster(layer, is_model_channels_last)
    if parametrize.is_parametrized(layer):
        raise Unsuitable("removing its parametrisation presumes its class")
    if not hasattr(layer, "keeps_signature"):  # `optimize` may have made it a block
        adopt(layer, ImageLayer)
