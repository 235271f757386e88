"""Gradients, autocast rules and `vmap` of the ops. Importing registers them."""

from . import attention, experts, fp8_linear, gemm, loss, norm
from .vmap import register_vmap

__all__ = ["attention", "experts", "fp8_linear", "gemm", "loss", "norm"]

register_vmap()
