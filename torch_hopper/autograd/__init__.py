"""Gradients and autocast rules of the ops. Importing registers them."""

from . import attention, gemm, norm

__all__ = ["attention", "gemm", "norm"]
