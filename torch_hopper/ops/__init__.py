"""The ops of `torch.ops.hopper`: schema, checks, fake and launch. Importing registers them."""

from . import attention, gemm, linear, norm, scaled_gemm

__all__ = ["attention", "gemm", "linear", "norm", "scaled_gemm"]
