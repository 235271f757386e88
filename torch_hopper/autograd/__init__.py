"""The gradients of the ops, in a file for each family. Importing registers them."""

from . import (
    attention,
    blocks,
    conv,
    experts,
    fp8_linear,
    gemm,
    loss,
    mixers,
    muon,
    norm,
    quantized,
    rope,
    sparse,
)

__all__ = [
    "attention",
    "blocks",
    "conv",
    "experts",
    "fp8_linear",
    "gemm",
    "loss",
    "mixers",
    "muon",
    "norm",
    "quantized",
    "rope",
    "sparse",
]
