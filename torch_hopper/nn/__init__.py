"""Modules that stand in for those of `torch.nn`."""

from .conversion import ConversionReport, convert
from .experts import Experts
from .loss import LinearCrossEntropyLoss
from .modules import LayerNorm, Linear, RMSNorm

__all__ = [
    "ConversionReport",
    "Experts",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "convert",
]
