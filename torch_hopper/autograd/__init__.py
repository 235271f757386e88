"""Gradients and autocast rules of the ops. Importing registers them."""

from . import attention, fp8_linear, gemm, norm

__all__ = ["attention", "fp8_linear", "gemm", "norm"]
