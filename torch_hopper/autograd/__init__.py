"""The gradients of the ops, in a file for each family. Importing registers them."""

from . import attention, blocks, delta_rule, experts, fp8_linear, gemm, loss, muon, norm, rope

__all__ = [
    "attention",
    "blocks",
    "delta_rule",
    "experts",
    "fp8_linear",
    "gemm",
    "loss",
    "muon",
    "norm",
    "rope",
]
