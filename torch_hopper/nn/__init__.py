"""Modules that stand in for those of `torch.nn`."""

from .conversion import ConversionReport, convert
from .loss import LinearCrossEntropyLoss
from .modules import LayerNorm, Linear, RMSNorm

__all__ = [
    "ConversionReport",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "convert",
]
