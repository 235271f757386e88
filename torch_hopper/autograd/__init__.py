"""Gradients, autocast rules and `vmap` of the ops. Importing registers them."""

from . import attention, blocks, experts, fp8_linear, gemm, loss, muon, norm, rope
from .vmap import register_vmap

__all__ = ["attention", "blocks", "experts", "fp8_linear", "gemm", "loss", "muon", "norm", "rope"]

register_vmap()
